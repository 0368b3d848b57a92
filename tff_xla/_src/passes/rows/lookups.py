"""Gathers and scatters in which each index names one row of a table.

Such an equation also works on a few rows that have been taken out of the table, once
its indices name those.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.padding import arrays
from tff_xla._src.passes.rows.touched import NOWHERE

READS = frozenset({"dynamic_slice", "gather"})
WRITES = frozenset(
    {"dynamic_update_slice", "scatter", "scatter-add", "scatter-sub", "scatter-mul"}
    | {"scatter-max", "scatter-min"}
)
_Mode = lax.GatherScatterMode


def count(eqn: core.JaxprEqn) -> int:
    """Returns how many rows an equation names, or 0 if it is no such lookup."""
    name = eqn.primitive.name
    if name not in READS | WRITES or not all(x.size for x in jaxprs.avals(eqn.invars)):
        return 0
    if name.startswith("dynamic"):
        return int(_window(eqn)[:1] == (1,))
    plain = eqn.params["mode"] in (
        _Mode.CLIP,
        _Mode.FILL_OR_DROP,
        _Mode.PROMISE_IN_BOUNDS,
    )
    batched = eqn.params["dimension_numbers"].operand_batching_dims
    if batched or not plain or 0 not in _indexed(eqn) or _window(eqn)[0] != 1:
        return 0
    return math.prod(jaxprs.avals(eqn.invars)[1].shape[:-1])


def _indexed(eqn: core.JaxprEqn) -> Sequence[int]:
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "gather":
        return numbers.start_index_map
    return numbers.scatter_dims_to_operand_dims


def _window(eqn: core.JaxprEqn) -> tuple[int, ...]:
    if eqn.primitive.name in READS:
        return tuple(eqn.params["slice_sizes"])
    table, *others = jaxprs.avals(eqn.invars)
    if eqn.primitive.name == "dynamic_update_slice":
        return others[0].shape
    numbers = eqn.params["dimension_numbers"]
    sizes = (others[1].shape[axis] for axis in numbers.update_window_dims)
    flat = numbers.inserted_window_dims
    return tuple(1 if axis in flat else next(sizes) for axis in range(table.ndim))


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An equation for which `count` is positive, with all operands but the table."""

    eqn: core.JaxprEqn
    operands: Arrays

    def rows(self) -> jax.Array:
        """Returns the row that each index names. One that is dropped has `NOWHERE`."""
        length = np.int32(jaxprs.avals(self.eqn.invars)[0].shape[0])
        if self.eqn.primitive.name.startswith("dynamic"):
            start = self.operands[self.eqn.primitive.name in WRITES]
            return jnp.clip(arrays.as_int32(jnp.reshape(start, 1)), 0, length - 1)
        rows = self._indices()[..., _indexed(self.eqn).index(0)].ravel()
        return jnp.where((rows >= 0) & (rows < length), rows, NOWHERE)

    def apply(self, part: jax.Array, positions: jax.Array) -> jax.Array:
        """Evaluates it on a part of the table, which has its rows at `positions`.

        A position that is out of range is dropped, or gives the gather's fill value.
        """
        name, operands = self.eqn.primitive.name, self.operands
        if name.startswith("dynamic"):
            at = int(name in WRITES)
            others = map(arrays.as_int32, operands[at + 1 :])
            args = [part, *operands[:at], positions[0], *others]
            [result] = jaxprs.bind(self.eqn, args)
            inside = (positions[0] >= 0) & (positions[0] < len(part))
            return jnp.where(inside, result, part) if at else result
        indices = self._indices()
        column = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1)
        own = positions.reshape(*indices.shape[:-1], 1)
        indices = jnp.where(column == _indexed(self.eqn).index(0), own, indices)
        params = {"mode": _Mode.FILL_OR_DROP} if name in WRITES else {}
        return jaxprs.bind(
            self.eqn,
            [part, indices, *operands[1:]],
            indices_are_sorted=False,
            unique_indices=False,
            **params,
        )[0]

    def _indices(self) -> jax.Array:
        indices, mode = arrays.as_int32(self.operands[0]), self.eqn.params["mode"]
        # Where an index breaks its promise, XLA clamps a gather and drops a scatter.
        promised = mode == _Mode.PROMISE_IN_BOUNDS and self.eqn.primitive.name in READS
        if mode != _Mode.CLIP and not promised:
            return indices
        last = np.subtract(jaxprs.avals(self.eqn.invars)[0].shape, _window(self.eqn))
        return jnp.clip(indices, 0, last[list(_indexed(self.eqn))].astype(np.int32))
