"""Makes a plan, by evaluating lambdas, blocks, structs and selections away."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import federated_language as fl
import jax
from federated_language.proto import computation_pb2
from federated_language.proto.computation_pb2 import Computation

from tff_xla._src.compiler.planning import builder, intrinsics, pipelines, type_checks
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.builder import Value
from tff_xla._src.frontends import local_computation, protos
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values import structures

LocalReader = Callable[[Computation], LocalComputation]
Versions = list[tuple[int, Value]]  # Where in its block a name is bound, and to what.

_MAX_CALLS = 200_000  # Twenty lambdas that each call the last twice make a million.


@dataclasses.dataclass(frozen=True)
class Scope:
    """The first `count` bindings of a block. Closures share it instead of copying."""

    parent: "Scope | None" = None
    bindings: dict[str, Versions] = dataclasses.field(default_factory=dict)
    count: int = 0

    def bind(self, name: str, value: Value) -> "Scope":
        self.bindings.setdefault(name, []).append((self.count, value))
        return Scope(self.parent, self.bindings, self.count + 1)

    def look_up(self, name: str) -> Value:
        scope: Scope | None = self
        while scope is not None:
            versions = scope.bindings.get(name, [])
            if visible := bisect.bisect_left(versions, scope.count, key=lambda v: v[0]):
                return versions[visible - 1][1]
            scope = scope.parent
        raise type_checks.malformed(f"it refers to `{name}`, which it does not define")


def make_plan(
    proto: Computation,
    read_local: LocalReader = protos.from_proto,
    functions: Sequence[Computation] = (),
    join_from: float = math.inf,
) -> plans.Plan:
    """Returns the plan of a `Computation`, over the flat values of its type.

    `functions` are the `Computation`s for the functions in its parameter, in order. If
    an aggregation has `join_from` small tensors, they are joined into a few vectors.
    """
    evaluator, given = _Evaluator(read_local, join_from), list(functions)

    def parameter(type_spec: fl.Type | None) -> Value:
        if isinstance(type_spec, fl.StructType):
            return tuple(map(parameter, type_spec))
        if isinstance(type_spec, fl.FunctionType) and given:
            return evaluator.value(given.pop(0), Scope())
        return builder.variables(type_spec)

    signature = fl.Type.from_proto(proto.type)
    argument = parameter(signature.parameter)
    inputs = tuple(x for x in jax.tree.leaves(argument) if isinstance(x, plans.Var))
    try:
        result = evaluator.call(evaluator.value(proto, Scope()), argument)
    except RecursionError:
        raise ValueError(
            "The computation's functions call each other without end, or more deeply "
            "than Python's recursion limit allows."
        ) from None
    type_checks.require(result, signature.result, "its result", local=False)
    outputs = builder.flat(result)
    steps = pipelines.joined(evaluator.builder.steps, outputs)
    missing = {op for s in steps for comp in s.local_comps for op in comp.unsupported}
    if missing:
        raise NotImplementedError(
            f"The computation uses ops that tff_xla cannot run: "
            f"{', '.join(sorted(missing))}. Replace them with supported ops, or do "
            "that work before the call and pass its result as an argument."
        )
    return plans.Plan(inputs, steps, outputs)


class _Evaluator:
    def __init__(self, read_local: LocalReader, join_from: float) -> None:
        self.builder = builder.Builder(join_from)
        self._read_local = read_local
        self._local_comps: dict[bytes, LocalComputation] = {}
        self._calls = 0

    def value(self, proto: Computation, scope: Scope) -> Value:
        match proto.WhichOneof("computation"):
            case "reference":
                return scope.look_up(proto.reference.name)
            case "selection":
                source = self.value(proto.selection.source, scope)
                return _select(source, proto.selection.index)
            case "struct":
                return tuple(self.value(e.value, scope) for e in proto.struct.element)
            case "block":
                inner = Scope(scope)
                for local in proto.block.local:
                    inner = inner.bind(local.name, self.value(local.value, inner))
                return self.value(proto.block.result, inner)
            case "lambda":
                return functools.partial(self._enter, getattr(proto, "lambda"), scope)
            case "call":
                function = self.value(proto.call.function, scope)
                if not proto.call.HasField("argument"):
                    return self.call(function, None)
                return self.call(function, self.value(proto.call.argument, scope))
            case "intrinsic":
                type_spec = fl.Type.from_proto(proto.type)
                _require_moderate(type_spec)
                return intrinsics.value(proto.intrinsic.uri, type_spec, self.builder)
            case "literal":
                type_spec = fl.Type.from_proto(proto.type)
                array = fl.array_from_proto(proto.literal.value)
                tensor = structures.to_tensor(array, type_spec)
                return self.builder.constant(tensor, type_spec)
            case "tensorflow" | "xla":
                # One that is never called is never read.
                local_comp = functools.cache(lambda: self._read(proto))
                return lambda argument: self._call_local(local_comp(), argument)
            case "placement":
                return ()
            case "data":
                raise NotImplementedError(
                    "The computation holds a `data` node, which tff_xla cannot "
                    "evaluate. Pass the data as an argument."
                )
        raise type_checks.malformed("one of its nodes is empty")

    def call(self, function: Value, argument: Value) -> Value:
        if not callable(function):
            raise type_checks.malformed("it calls what is not a function")
        self._calls += 1
        if self._calls > _MAX_CALLS:
            raise ValueError(
                f"The computation makes more than {_MAX_CALLS:,} calls. Put the loop "
                "inside a local computation, or around the computation."
            )
        return function(argument)

    def _enter(
        self, fn: computation_pb2.Lambda, scope: Scope, argument: Value
    ) -> Value:
        inner = Scope(scope).bind(fn.parameter_name, argument)
        return self.value(fn.result, inner)

    def _call_local(self, local_comp: LocalComputation, argument: Value) -> Value:
        what = f"the argument of {local_comp.name}"
        type_checks.require(argument, local_comp.signature.parameter, what)
        return self.builder.call(local_comp, argument)

    def _read(self, proto: Computation) -> LocalComputation:
        if not proto.type.HasField("function"):
            raise type_checks.malformed(
                "the type of a local computation is not a function"
            )
        key = proto.SerializeToString(deterministic=True)
        if key not in self._local_comps:
            self._local_comps[key] = self._read_local(proto)
        return self._local_comps[key]


def _select(source: Value, index: int) -> Value:
    if not isinstance(source, tuple) or not 0 <= index < len(source):
        raise type_checks.malformed(f"it selects a field {index} that does not exist")
    return source[index]


def _require_moderate(type_spec: fl.Type) -> None:
    """An intrinsic that is no function is a constant, of any size that it declares."""
    types = structures.flat_types(type_spec)
    tensors = [t for t in types if isinstance(t, fl.TensorType)]
    sizes = (math.prod(structures.empty_shape(t)) * t.dtype.itemsize for t in tensors)
    local_computation.require_moderate_constants(sum(sizes))
