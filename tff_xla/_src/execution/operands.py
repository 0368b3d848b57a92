"""The inputs of a plan as the flat list that its XLA program takes.

Each array costs a transfer, so the small tables that say which client is where
travel as one.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from tff_xla._src import lowering
from tff_xla._src.compiler.plan import Plan


class Operands:
    """Converts between the two, for inputs of one layout. The table comes last."""

    def __init__(
        self, plan: Plan, inputs: lowering.Inputs, mesh: jax.sharding.Mesh
    ) -> None:
        self.inputs = _shapes(plan, inputs, mesh)
        shapes, self._tree = jax.tree.flatten(self.inputs)
        self._devices = mesh.shape[lowering.AXIS]
        tables = set(map(id, _tables(self.inputs)))
        self._merged = [i for i, shape in enumerate(shapes) if id(shape) in tables]
        self._apart = [i for i, shape in enumerate(shapes) if id(shape) not in tables]
        widths = [shapes[i].size // self._devices for i in self._merged]
        self._ends = list(itertools.accumulate(widths, initial=0))
        sharding = jax.NamedSharding(mesh, P(lowering.AXIS))
        table = jax.ShapeDtypeStruct(
            (self._devices, self._ends[-1]), np.int32, sharding=sharding
        )
        self.shapes = [shapes[i] for i in self._apart] + [table] * bool(self._merged)

    def flatten(self, inputs: lowering.Inputs) -> list[Any]:
        arrays = jax.tree.leaves(inputs)
        operands = [arrays[i] for i in self._apart]
        if self._merged:
            parts = [arrays[i].reshape(self._devices, -1) for i in self._merged]
            operands.append(np.concatenate(parts, axis=1))
        return operands

    def unflatten(self, operands: Sequence[Any]) -> lowering.Inputs:
        arrays = dict(zip(self._apart, operands, strict=False))
        for i, span in zip(self._merged, itertools.pairwise(self._ends), strict=True):
            arrays[i] = operands[-1][:, slice(*span)].reshape(-1)
        return jax.tree.unflatten(self._tree, (arrays[i] for i in range(len(arrays))))


def _tables(inputs: lowering.Inputs) -> list[Any]:
    if inputs.slot_table is None:
        return []
    pools = [x for x in inputs.values if isinstance(x, lowering.RaggedInput)]
    parts = [inputs.slot_table.clients, inputs.slot_table.counts]
    parts += jax.tree.leaves([(pool.starts, pool.lengths) for pool in pools])
    return [part for part in parts if part.sharding.spec == P(lowering.AXIS)]


def layout(inputs: lowering.Inputs, mesh: jax.sharding.Mesh) -> Hashable:
    """Returns all that an executable depends on."""
    arrays, tree = jax.tree.flatten(inputs)
    if len(mesh.axis_names) == 1:
        return tree, *(array.shape for array in arrays)
    return tree, *((x.shape, getattr(x, "sharding", None)) for x in arrays)


def _shapes(plan: Plan, inputs: lowering.Inputs, mesh: jax.sharding.Mesh) -> Any:
    """Replaces each array with its shape, dtype and sharding."""

    def describe(array: Any, spec: P | None = None) -> jax.ShapeDtypeStruct:
        if spec is None:
            spec = array.sharding.spec if hasattr(array, "sharding") else P()
        sharding = jax.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(np.shape(array), array.dtype, sharding=sharding)

    values = [
        jax.tree.map(describe, x, x.specs())
        if v.per_client
        else jax.tree.map(describe, x)
        for v, x in zip(plan.inputs, inputs.values, strict=True)
    ]
    slot_table = inputs.slot_table and jax.tree.map(
        describe, inputs.slot_table, inputs.slot_table.specs()
    )
    return lowering.Inputs(values, slot_table, describe(inputs.entropy))
