"""A sequence that only notes the calls of its methods in the trace.

Such a trace does not depend on how a call stores its sequences, so `replay` can make
the same calls on any of them.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Aval, PyTree, Size
from tff_xla._src.passes.padding.python_sizes import reals
from tff_xla._src.values import sequences
from tff_xla._src.values.sequences import base, loops

HANDLE = jax.core.ShapedArray((), np.int32)  # What a sequence is in the trace.

# Its operands are a sequence's handle, and the traced arguments of the method.
method_p = compat.define_primitive(
    "tff_xla_sequence_method",
    lambda *_, results, **__: list(results),
    multiple_results=True,
)


class Outlined(sequences.Sequence):
    """Has the shapes of an element. `rows(size)` gives the size of a batch."""

    def __init__(
        self, handle: jax.Array, element: PyTree, rows: Callable[[int], Size]
    ) -> None:
        self.handle, self.element, self._rows = handle, element, rows

    @property
    def length(self) -> jax.Array:
        return self._call("length", [])[0]

    def reduce(self, initial: PyTree, fn: Callable[[PyTree, PyTree], PyTree]) -> PyTree:
        state, traced, consts = loops.settle(_of_arrays(fn), initial, self.element)
        leaves, tree = jax.tree.flatten(state)
        avals = list(map(jax.typeof, leaves))
        jaxpr = compat.without_consts(traced.jaxpr)
        results = self._call("reduce", [*consts, *leaves], avals, jaxpr=jaxpr)
        return jax.tree.unflatten(tree, results)

    def map(self, fn: Callable[[PyTree], PyTree]) -> "Outlined":
        traced, consts = jaxprs.trace(_of_arrays(fn), self.element)
        [handle] = self._call("map", consts, jaxpr=compat.without_consts(traced.jaxpr))
        return Outlined(handle, traced.out_shape, self._rows)

    restructure = map

    def shuffle(self, key: jax.Array) -> "Outlined":
        return Outlined(self._call("shuffle", [key])[0], self.element, self._rows)

    def repeat(self, n: base.Count) -> "Outlined":
        return self._counted("repeat", n)

    def take(self, n: base.Count) -> "Outlined":
        return self._counted("take", n)

    def batch(self, size: int) -> "Outlined":
        size = base.batch_size(size)
        rows = self._rows(size)
        element = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape)), self.element)
        return Outlined(self._call("batch", [], count=size)[0], element, self._rows)

    def _counted(self, method: str, n: base.Count) -> "Outlined":
        if isinstance(n, jax.core.Tracer):
            [handle] = self._call(method, [n])
        else:
            [handle] = self._call(method, [], count=np.asarray(n).item())
        return Outlined(handle, self.element, self._rows)

    def _call(
        self,
        method: str,
        operands: Sequence[object],
        results: Sequence[Aval] = (HANDLE,),
        **params: object,
    ) -> list[jax.Array]:
        return method_p.bind(
            self.handle, *operands, method=method, results=tuple(results), **params
        )


def _of_arrays(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A function may return a size where it means an array."""
    return lambda *args: jax.tree.map(reals.to_array, fn(*args))
