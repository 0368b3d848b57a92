"""Evaluates a graph on JAX arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from tff_xla._src.base import compat
from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends.torch import (
    custom_gradients,
    graphs,
    integers,
    layouts,
    ops,
    sizes,
)
from tff_xla._src.frontends.torch.graphs import Graph, Ref, Step, Type
from tff_xla._src.frontends.torch.layouts import Tensor


def run(
    graph: Graph, known: sizes.Sizes, key: jax.Array, args: Sequence[Tensor]
) -> tuple[PyTree, dict[int, Tensor]]:
    """Returns the result, and the new value of each argument that is written."""
    values: dict[str, Any] = dict(zip(graph.inputs, args, strict=True))
    with compat.allow_explicit_x64():
        values |= {name: integers.constant(x) for name, x in graph.constants.items()}
        frame = _Frame(values, known)
        frame.run(graph.steps, key)
        results = frame.read((graph.result, dict(graph.written)))
        return jax.tree.map(integers.narrowed, results)


class _Frame:
    """The values of a graph's names and symbols."""

    def __init__(self, values: dict[str, Any], known: sizes.Sizes) -> None:
        self._values, self._known = values, known

    def run(self, steps: Sequence[Step], key: jax.Array) -> None:
        starts = {}
        for number, step in enumerate(steps):
            if step.op == custom_gradients.START:
                starts[step.name] = number
                value = jax.tree.map(jnp.zeros_like, self.read(step.result))
            elif step.op == custom_gradients.END:
                backward = steps[starts[step.args[1][0].name] + 1 : number]
                value = self._with_gradients(step, backward, key, number)
            else:
                value = self._apply(step, key, number)
            self._values[step.name] = value

    def read(self, tree: Any) -> Any:
        return jax.tree.map(self._value, tree)

    def _value(self, x: Any) -> Any:
        if isinstance(x, Ref):
            value = self._values[x.name]
            return value if x.index is None else value[x.index]
        if isinstance(x, sympy.Basic):
            return sizes.evaluate(x, self._known)
        if isinstance(x, Type):
            return jax.ShapeDtypeStruct(self.read(x.shape), self._value(x.dtype))
        return jax.dtypes.canonicalize_dtype(x) if isinstance(x, np.dtype) else x

    def _apply(self, step: Step, key: jax.Array, number: int) -> Any:
        rule, x64 = ops.find(step.op), jax.enable_x64.value
        assert rule is not None
        args, kwargs, result = self.read((step.args, step.kwargs, step.result))
        if not x64 and (x64 := integers.needs_64_bits(step, (args, kwargs))):
            args, kwargs = integers.widened((args, kwargs))
            result = jax.tree.map(_with_all_bits, step.result, result)
        if "result" in rule.wants:
            kwargs["result"] = result
        if "key" in rule.wants:
            kwargs["key"] = jax.random.fold_in(key, number)
        with jax.enable_x64(x64):
            return _cast(step, rule.fn(*args, **kwargs), result)

    def _with_gradients(
        self, step: Step, backward: Sequence[Step], key: jax.Array, number: int
    ) -> list[jax.Array]:
        """Returns a `torch.autograd.Function`'s outputs, with its own derivative."""
        outputs, cotangents, inputs, gradients = step.args
        made = {cotangents[0].name, *(s.name for s in backward)}
        read = graphs.refs([gradients, [(s.args, s.kwargs) for s in backward]])
        saved = {x.name: self._values[x.name] for x in read if x.name not in made}

        def differentiate(residuals: Any, given: list[jax.Array]) -> Any:
            saved, key = residuals
            frame = _Frame(saved | {cotangents[0].name: given}, self._known)
            with compat.allow_explicit_x64():
                frame.run(backward, key)
                return None, layouts.plain(frame.read(gradients)), None

        joined = jax.custom_vjp(lambda outputs, inputs, residuals: outputs)
        joined.defvjp(lambda outputs, _, residuals: (outputs, residuals), differentiate)
        residuals = saved, jax.random.fold_in(key, number)
        return joined(*layouts.plain([*self.read([outputs, inputs]), residuals]))


def _with_all_bits(exported: Type, held: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return held.update(dtype=np.int64) if exported.dtype == np.int64 else held


def _cast(step: Step, value: Any, result: Any) -> Any:
    """Gives a rule's results the dtypes that PyTorch's have."""
    if value is None or result is None:
        return None
    if isinstance(result, list):
        return [_cast(step, *pair) for pair in zip(value, result, strict=True)]
    value = layouts.cast(value, result.dtype)
    if value.ndim != result.ndim or any(
        type(found) is type(wanted) is int and found != wanted
        for found, wanted in zip(value.shape, result.shape, strict=True)
    ):
        raise AssertionError(
            f"The rule for {step.op} gives the shape {value.shape}, and PyTorch "
            f"{result.shape}."
        )
    return value
