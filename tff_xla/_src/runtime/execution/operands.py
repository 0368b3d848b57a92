"""The inputs of a plan as the flat list that its XLA program takes.

Each array costs a transfer, so the small tables that say which client is where
travel as one.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler.lowering import AXIS, Inputs, RaggedInput
from tff_xla._src.compiler.planning.plan import Plan


class Operands:
    """Converts between the two, for inputs of one layout. The table comes last."""

    def __init__(self, plan: Plan, inputs: Inputs, mesh: Mesh) -> None:
        self.inputs = _shapes(plan, inputs, mesh)
        shapes, self._tree = jax.tree.flatten(self.inputs)
        self._devices = mesh.shape[AXIS]
        tables = set(map(id, _tables(self.inputs)))
        self._merged = [i for i, shape in enumerate(shapes) if id(shape) in tables]
        self._apart = [i for i, shape in enumerate(shapes) if id(shape) not in tables]
        widths = [shapes[i].size // self._devices for i in self._merged]
        self._ends = list(itertools.accumulate(widths, initial=0))
        sharding = jax.NamedSharding(mesh, P(AXIS))
        shape = self._devices, self._ends[-1]
        table = jax.ShapeDtypeStruct(shape, np.int32, sharding=sharding)
        self.shapes = [shapes[i] for i in self._apart] + [table] * bool(self._merged)

    def flatten(self, inputs: Inputs) -> list[Array]:
        arrays = jax.tree.leaves(inputs)
        operands = [arrays[i] for i in self._apart]
        if self._merged:
            parts = [arrays[i].reshape(self._devices, -1) for i in self._merged]
            operands.append(np.concatenate(parts, axis=1))
        return operands

    def unflatten(self, operands: Sequence[jax.Array]) -> Inputs:
        arrays = dict(zip(self._apart, operands, strict=False))
        for i, span in zip(self._merged, itertools.pairwise(self._ends), strict=True):
            arrays[i] = operands[-1][:, slice(*span)].reshape(-1)
        return jax.tree.unflatten(self._tree, (arrays[i] for i in range(len(arrays))))


def _tables(inputs: Inputs) -> list[jax.ShapeDtypeStruct]:
    """Picks, from the shapes of the inputs, those that travel in the one table."""
    if inputs.slot_table is None:
        return []
    ragged = [x for x in inputs.values if isinstance(x, RaggedInput)]
    parts = [inputs.slot_table.clients, inputs.slot_table.counts]
    parts += jax.tree.leaves([(x.starts, x.lengths) for x in ragged])
    return [part for part in parts if part.sharding.spec == P(AXIS)]


def layout(inputs: Inputs, mesh: Mesh) -> Hashable:
    """Returns all that an executable depends on."""
    arrays, tree = jax.tree.flatten(inputs)
    if len(mesh.axis_names) == 1:
        return tree, *(array.shape for array in arrays)
    return tree, *((x.shape, getattr(x, "sharding", None)) for x in arrays)


def _shapes(plan: Plan, inputs: Inputs, mesh: Mesh) -> Inputs:
    """Replaces each array with its shape, dtype and sharding."""

    def describe(array: Any, spec: P | None = None) -> jax.ShapeDtypeStruct:
        if spec is None:
            spec = array.sharding.spec if hasattr(array, "sharding") else P()
        sharding = jax.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(np.shape(array), array.dtype, sharding=sharding)

    def sharded(x: PyTree) -> PyTree:
        return jax.tree.map(describe, x, x.specs())

    values = [
        sharded(x) if var.per_client else jax.tree.map(describe, x)
        for var, x in zip(plan.inputs, inputs.values, strict=True)
    ]
    slot_table = inputs.slot_table and sharded(inputs.slot_table)
    return Inputs(values, slot_table, describe(inputs.entropy))
