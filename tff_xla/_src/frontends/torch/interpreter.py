"""Evaluates a graph on JAX arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from tff_xla._src.frontends.torch import layouts, ops, sizes
from tff_xla._src.frontends.torch.graphs import Graph, Ref, Step, Type
from tff_xla._src.frontends.torch.layouts import Tensor


def run(
    graph: Graph, known: sizes.Sizes, key: jax.Array, args: Sequence[Tensor]
) -> tuple[list[Any], dict[int, Tensor]]:
    """Returns the outputs, and the new value of each argument that is written."""
    values: dict[str, Any] = dict(zip(graph.inputs, args, strict=True))
    values |= {name: jnp.asarray(x) for name, x in graph.constants.items()}

    def value_of(x: Any) -> Any:
        if isinstance(x, Ref):
            return values[x.name] if x.index is None else values[x.name][x.index]
        if isinstance(x, sympy.Basic):
            return sizes.evaluate(x, known)
        if isinstance(x, Type):
            return jax.ShapeDtypeStruct(read(x.shape), read(x.dtype))
        return jax.dtypes.canonicalize_dtype(x) if isinstance(x, np.dtype) else x

    def read(tree: Any) -> Any:
        return jax.tree.map(value_of, tree)

    for number, step in enumerate(graph.steps):
        rule = ops.find(step.op)
        assert rule is not None
        result, kwargs = read((step.result, step.kwargs))
        if "result" in rule.wants:
            kwargs["result"] = result
        if "key" in rule.wants:
            kwargs["key"] = jax.random.fold_in(key, number)
        values[step.name] = _cast(step, rule.fn(*read(step.args), **kwargs), result)
    return read((list(graph.outputs), dict(graph.written)))


def _cast(step: Step, value: Any, result: Any) -> Any:
    """Gives a rule's results the dtypes that PyTorch's have."""
    if value is None or result is None:
        return None
    if isinstance(result, list):
        return [_cast(step, *pair) for pair in zip(value, result, strict=True)]
    if not isinstance(value, layouts.Permuted):
        value = jnp.asarray(value, result.dtype)
    elif value.dtype != result.dtype:
        value = layouts.Permuted(value.array.astype(result.dtype), value.order)
    if value.ndim != result.ndim or any(
        type(found) is type(wanted) is int and found != wanted
        for found, wanted in zip(value.shape, result.shape, strict=True)
    ):
        raise AssertionError(
            f"The rule for {step.op} gives the shape {value.shape}, and PyTorch "
            f"{result.shape}."
        )
    return value
