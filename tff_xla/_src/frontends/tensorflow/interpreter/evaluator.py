"""Evaluates a function: one loop over its nodes, and one rule for each.

A value on an edge may be a tensor, a `Padded` array, a handle, a list, a dataset, or
`None` if nothing reads it. Only the rules know which, so here they are typed `Any`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src.base import compat, errors, jaxprs
from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Edge, Function, Node, op_registry
from tff_xla._src.frontends.tensorflow.interpreter import nested_trace
from tff_xla._src.frontends.tensorflow.values import (
    intervals,
    resources,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.tensors import Deferred
from tff_xla._src.passes import effects, padding

Outputs = list[list[Any]]  # For each named output of an op, its tensors.
Values = dict[str, Outputs]  # By the name of the node.

_SMALL = 4096  # Up to this size NumPy is quicker than compiling for a new shape.
_RANDOM = (effects.primitives.fresh_bits_p, effects.primitives.now_p)


def call(function: Function, args: Sequence[object]) -> list[Any]:
    """Returns the results of `function`."""
    if len(args) != len(function.parameters):
        raise ValueError(
            f"The TensorFlow function `{function.name}` takes "
            f"{len(function.parameters)} arguments, but is given {len(args)}."
        )
    if any(map(padding.is_padded, args)):  # Another function selected some rows.
        return nested_trace.call_padded(
            functools.partial(call, function), list(args), ()
        )
    given: Values = {}
    for edge, x in zip(function.parameters, args, strict=True):
        [row] = given.setdefault(edge.node, [[]])
        row += [None] * (edge.position + 1 - len(row))
        row[edge.position] = x
    with resources.at(*resources.path(), function.name):
        return _resume(function, list(function.nodes.values()), given)


def _resume(function: Function, nodes: Sequence[Node], values: Values) -> list[Any]:
    """Evaluates `nodes`, the rest of the function."""

    def read(edge: Edge) -> Any:
        try:
            outputs = values[edge.node]
            if len(outputs) == 1:
                return outputs[0][edge.position]
            if edge.output is None:
                return [x for output in outputs for x in output][edge.position]
            names = function.nodes[edge.node].output_names
            return outputs[names.index(edge.output)][edge.position]
        except (LookupError, ValueError):
            raise ValueError(f"The TensorFlow graph lacks the tensor {edge}.") from None

    for done, node in enumerate(nodes, 1):
        outputs = values[node.name] = _run(node, list(map(read, node.inputs)))
        if any(padding.is_padded(x) for output in outputs for x in output):
            # Only a function under `padding.call` can see the true size of a batch or
            # a selection. So the remaining nodes become such a function.
            def rest(outputs: Outputs, done: int = done) -> list[Any]:
                opened = {**values, nodes[done - 1].name: outputs}
                return _resume(function, nodes[done:], opened)

            return nested_trace.call_padded(
                rest, outputs, outside=list(values.values())
            )
        for name in function.last_uses.get(node.name, ()):
            del values[name]
    return [edge and read(edge) for edge in function.results]


def _run(node: Node, inputs: list[Any]) -> Outputs:
    """Applies the node's rule, and says in any error which node it was."""
    try:
        if not node.callees:
            outputs = apply(node, inputs)
            return [[intervals.noted(node.op, inputs, x) for x in xs] for xs in outputs]
        with resources.at(*resources.path(), node.name):
            return apply(node, inputs)
    except NotImplementedError as error:
        error.add_note(f"In {node}.")
        raise
    except errors.NotCompilableError as error:
        if node.callees or node.op in node.library:
            raise
        raise errors.NotCompilableError(f"in {node}, {error}") from error
    except Exception as error:
        if not compat.is_tracing():
            error.add_note(f"In {node}.")
            raise
        # This code may never run, or fail only for symbolic sizes. Stepwise tells.
        cause = str(error).partition("\n")[0]
        raise errors.NotCompilableError(f"{node} cannot be traced: {cause}") from error


def apply(node: Node, inputs: list[Any]) -> Outputs:
    """Applies the node's rule."""
    if node.op in node.library:
        return [[x] for x in call(node.library[node.op], inputs)]
    rule = op_registry.RULES[node.op]
    shortcut = op_registry.SHORTCUTS.get(node.op)
    if shortcut and any(isinstance(x, tensors.Sizes) for x in inputs):
        inputs = list(map(_computed, inputs))  # Or the result could be no shape.
    if shortcut and not any(isinstance(x, jax.Array | Deferred) for x in inputs):
        with np.errstate(all="ignore"):
            result = shortcut(node, *inputs)
        if result is not NotImplemented:
            return _outputs(rule, result)
    if rule.inputs == "raw":
        return _outputs(rule, rule.function(node, *inputs))
    if rule.inputs == "numpy":
        arrays = [tensors.static(x, "an input that XLA cannot take") for x in inputs]
        return _outputs(rule, rule.function(node, *arrays))
    # By default a TPU multiplies float32 in bfloat16, and a GPU in TensorFloat-32.
    precision = jax.default_matmul_precision.value or "float32"
    with tensors.as_jax(inputs) as converted, jax.default_matmul_precision(precision):
        outputs = _outputs(rule, rule.function(node, *converted))
        outputs = [list(map(tensors.origin, output)) for output in outputs]
    return _defer(node, inputs, outputs)


def _computed(x: object) -> object:
    """Returns a deferred scalar or vector as a NumPy array, if it is constant."""
    value = tensors.known(x) if isinstance(x, Deferred) and x.ndim < 2 else None
    return x if value is None else value


def _outputs(rule: op_registry.Rule, result: Any) -> Outputs:
    if result is None:
        return []
    groups = result if len(rule.outputs) > 1 else [result]
    return [
        list(map(_normal, group if type(group) in (list, tuple) else [group]))
        for group in groups
    ]


def _normal(x: Any) -> object:
    """Makes NumPy arrays of scalars and of small concrete results."""
    if isinstance(x, bytes):
        return np.array(x, dtype=object)
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    if isinstance(x, np.generic) or (concrete and x.size <= _SMALL):
        return np.asarray(x)
    return x


def _defer(node: Node, inputs: list[Any], outputs: Outputs) -> Outputs:
    """Marks the tracers that were made from constants alone."""
    if not all(isinstance(x, np.ndarray | Deferred) for x in inputs):
        return outputs
    fold: Callable[[], Any] = functools.cache(lambda: _fold(node, inputs))

    def wrap(x: object, i: int, j: int) -> object:
        return tensors.defer(x, lambda: (y := fold()) and y[i][j], inputs)

    return [[wrap(x, i, j) for j, x in enumerate(xs)] for i, xs in enumerate(outputs)]


def _fold(node: Node, inputs: list[Any]) -> Outputs | None:
    """Computes a node now, unless it draws randomness or fails a check."""
    values = list(map(tensors.known, inputs))
    if any(x is None for x in values):
        return None

    def run() -> Outputs:
        return jax.tree.map(to_jax, apply(node, values))

    with jax.core.eval_context():
        traced, consts = jaxprs.trace(run)
        if any(eqn.primitive in _RANDOM for eqn in jaxprs.walk(traced.jaxpr)):
            return None
        if not effects.has_effects(traced.jaxpr):
            return jax.tree.map(np.asarray, jax.jit(traced.__call__)(consts))

        @jax.jit
        def checked(consts: list[Array]) -> tuple[effects.State, Outputs]:
            start = effects.initial_state(np.zeros(4, np.uint32), 0, 0)
            return effects.discharge(lambda: traced(consts), start, effects.Failures())

        state, outputs = jax.tree.map(np.asarray, checked(consts))
    return None if state.failure else outputs
