"""Turns TFF's proto for a TensorFlow graph into a `LocalComputation`.

The proto holds the graph and two *bindings*, which name the graph's tensors for the
parameter and for the result. This module also converts between sequences and datasets.
"""

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from federated_language.proto import computation_pb2

from tff_xla._src.base import compat, errors
from tff_xla._src.frontends.local_computation import DatasetUse, LocalComputation
from tff_xla._src.frontends.tensorflow.datasets import dataset, passes
from tff_xla._src.frontends.tensorflow.datasets.dataset import (
    Cardinality,
    Dataset,
    Stream,
)
from tff_xla._src.frontends.tensorflow.graph import (
    Edge,
    Function,
    Node,
    attributes,
    graphs,
    limits,
    op_registry,
    schema,
)
from tff_xla._src.frontends.tensorflow.interpreter import evaluator
from tff_xla._src.frontends.tensorflow.random import seeding
from tff_xla._src.frontends.tensorflow.values import resources, tensors
from tff_xla._src.passes import padding
from tff_xla._src.values import sequences, structures

_MAX_NAME = 60


def from_proto(proto: computation_pb2.Computation) -> LocalComputation:
    """Returns the local computation for a proto that holds a TensorFlow graph."""
    body, signature = proto.tensorflow, fl.Type.from_proto(proto.type)
    graph = schema.parse_graph(body.graph_def.value)
    library = graphs.Library(graph.library)
    token = [body.session_token_tensor_name] if body.session_token_tensor_name else []
    function = Function(
        "main",
        (Node(node, library) for node in graph.node),
        [Edge.parse(name) for name in _names(body.parameter) + token],
        [Edge.parse(name) for name in _names(body.result)],
        first=[Edge.parse(body.initialize_op).node] if body.initialize_op else [],
    )
    limits.check(function)
    parameter_types = structures.flat_types(signature.parameter)
    result_types = structures.flat_types(signature.result)
    bound = len(function.parameters) - len(token), len(function.results)
    if bound != (len(parameter_types), len(result_types)):
        raise ValueError(
            f"A TensorFlow graph of type {signature} is corrupt: it binds "
            f"{bound[0]} parameters and {bound[1]} results."
        )
    needs_token = bool(token) and len(parameter_types) in function.used
    generators = seeding.Generators(function, all(map(_is_fixed, parameter_types)))

    def evaluate(values: Sequence[Any]) -> list[Any]:
        for x in values:
            if isinstance(x, _Pipeline):
                resources.current().update(x.heap)
        args = [_argument(*pair) for pair in zip(values, parameter_types, strict=True)]
        if needs_token and compat.is_tracing():
            raise errors.NotCompilableError("it reads its session token")
        args += [np.array(uuid.uuid4().hex.encode(), object) for _ in token]
        return list(map(_declared, evaluator.call(function, args), result_types))

    def run(values: Sequence[Any]) -> list[Any]:
        with resources.using(generators.start()), resources.at():
            results = map(_result, evaluate(values))
            return list(map(_in_field_order, results, result_types))

    def as_pipelines(values: Sequence[Any]) -> list[Any]:
        with resources.using(generators.start()) as heap, resources.at():
            with resources.apart():
                made = evaluate(values)
            return [_Pipeline(x, heap) if isinstance(x, Dataset) else x for x in made]

    given, returned = map(_count_sequences, (parameter_types, result_types))
    use = DatasetUse(
        redraws=bool(returned) and passes.redraws(function),
        rereads=bool(given) and passes.rereads(function, given),
        # Each reader runs it again, and they must agree on such numbers.
        as_pipelines=as_pipelines
        if returned and not passes.draws_once(function)
        else None,
    )
    unsupported = function.ops.difference(op_registry.RULES)
    name = _describe(function, signature)
    return LocalComputation(name, signature, run, unsupported, datasets=use)


def _count_sequences(types: Sequence[fl.Type]) -> int:
    return sum(isinstance(type_spec, fl.SequenceType) for type_spec in types)


def _is_fixed(type_spec: fl.Type) -> bool:
    is_tensor = isinstance(type_spec, fl.TensorType)
    return is_tensor and fl.array_shape_is_fully_defined(type_spec.shape)


def _names(binding: computation_pb2.TensorFlow.Binding) -> list[str]:
    kind = binding.WhichOneof("binding")
    if kind == "struct":
        return [name for element in binding.struct.element for name in _names(element)]
    if kind == "sequence":
        sequence = binding.sequence
        return [sequence.variant_tensor_name or sequence.graph_def_tensor_name]
    return [binding.tensor.tensor_name] if kind else []


def _describe(function: Function, signature: fl.FunctionType) -> str:
    """Names a graph after the last `tf.function` that it calls, or else by its type."""
    for node in reversed(function.nodes.values()):
        if node.op.endswith("PartitionedCall") and node["f"].startswith("__inference_"):
            return node["f"].removeprefix("__inference_").rpartition("_")[0]
    text = str(signature)
    return f"TensorFlow {text if len(text) <= _MAX_NAME else text[:_MAX_NAME] + '...'}"


@dataclasses.dataclass(frozen=True)
class _Pipeline:
    """A dataset on its way to a graph that evaluates it, with its resources."""

    source: Dataset
    heap: resources.Heap


class _Endless(sequences.Listed):
    """An infinite dataset, on its way to a graph that takes a part of it."""

    def __init__(self, source: Dataset) -> None:
        self.source = source

    @property
    def elements(self) -> list[Any]:  # type: ignore[override]
        raise ValueError("Only a TensorFlow graph can take an infinite sequence.")


def _sorted_by_name(type_spec: fl.Type, start: int = 0) -> list[int]:
    """Orders the flat values as `tf.data` does: by name, even in an `OrderedDict`."""
    if not isinstance(type_spec, fl.StructType):
        return [start]
    fields = []
    for name, field in type_spec.items():
        fields.append((name or "", _sorted_by_name(field, start)))
        start += len(fields[-1][1])
    return [i for _, values in sorted(fields) for i in values]


def _reordered(x: sequences.Sequence, order: list[int]) -> sequences.Sequence:
    if order == sorted(order):
        return x
    return x.restructure(lambda element: tuple(element[i] for i in order))


def _in_field_order(x: Any, type_spec: fl.Type) -> Any:
    if not isinstance(type_spec, fl.SequenceType) or isinstance(x, _Endless):
        return x
    return _reordered(x, np.argsort(_sorted_by_name(type_spec.element)).tolist())


def _argument(x: Any, type_spec: fl.Type) -> Any:
    if not isinstance(type_spec, fl.SequenceType):
        return np.asarray(x) if isinstance(x, np.generic) else x
    if isinstance(x, _Endless | _Pipeline):
        return x.source
    order = _sorted_by_name(type_spec.element)
    x = _reordered(x, order)
    if isinstance(x, sequences.Indexed):
        return Dataset(lambda: x, lambda: iter(sequences.tabulate(x).elements()))
    if x.elements or not compat.is_tracing():
        return dataset.listed(
            [list(map(np.asarray, element)) for element in x.elements]
        )
    parts = [structures.flat_types(type_spec.element)[i] for i in order]
    if any(structures.dtype_of(part) == attributes.STRING for part in parts):
        return dataset.listed([])

    def blank(_: jax.Array) -> tuple[jax.Array, ...]:
        shapes = [[1 if n is None else n for n in part.shape or ()] for part in parts]
        return tuple(map(jnp.zeros, shapes, (part.dtype for part in parts)))

    return Dataset(lambda: sequences.Indexed(0, 0, blank), lambda: iter(()))


def _declared(x: Any, type_spec: fl.Type) -> Any:
    """Lets no corrupt graph pass a value off as one of another type."""
    if isinstance(type_spec, fl.SequenceType):
        fits = isinstance(x, Dataset)
    else:
        tensor = x.data if padding.is_padded(x) else x
        dtype = structures.dtype_of(type_spec)
        fits = hasattr(tensor, "dtype") and tensor.dtype == dtype
    if not fits:
        made = getattr(x, "dtype", type(x).__name__)
        raise ValueError(
            f"A TensorFlow graph is corrupt: it gives {made} for a {type_spec}."
        )
    return x


def _result(x: Any) -> Any:
    if not isinstance(x, Dataset):
        return x if padding.is_padded(x) else tensors.concrete(x)
    endless = x.cardinality is Cardinality.INFINITE
    if not compat.is_tracing():
        if endless:
            heap = resources.current()
            return _Endless(x.derive(x.indexed, lambda: _with_heap(x, heap)))
        return sequences.Listed(tuple(element) for element in x.stream())
    if endless:
        raise errors.NotCompilableError("it returns an infinite sequence")
    try:  # Tracing it now, while the heap is there. Later code may reread elements.
        return sequences.close(x.repeatable().indexed()).open()
    except (TypeError, ValueError) as error:
        raise errors.NotCompilableError(
            f"its dataset cannot be traced: {error}"
        ) from error


def _with_heap(source: Dataset, heap: resources.Heap) -> Stream:
    """Yields the elements, which may read the variables of the graph that made them."""
    with resources.using(heap):
        stream = source.stream()
    while True:
        with resources.using(heap):
            element = next(stream, None)
        if element is None:
            return
        yield element
