"""Skips the packing of a small call that is laid out like the two before it.

For a small model, assigning and packing the clients takes longer than the program. So
the operands of such a call are kept, and the next call only puts its values among them.
It serves loops in which the same clients take part in each round, as in cross-silo
training, and saves about 0.45 ms a round there. A sampled cohort is always packed.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler import lowering
from tff_xla._src.runtime.client_data import per_client
from tff_xla._src.runtime.client_data.per_client import CohortView, HostData, PerClient
from tff_xla._src.runtime.execution.executable import Prepared, on_mesh
from tff_xla._src.runtime.packing import packer
from tff_xla._src.values.sequences import columns

_MOST_BYTES = 2**16  # Of one input's members. Beyond it, the copy is the cost.

Values = Sequence[per_client.PlanValue]
# The position of an operand, that of the value which it is made from, and how.
Change = tuple[int, int, Callable[..., Array]]


class LastCall:
    """Remembers a plan's last call, and makes a shortcut when the next is like it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        # Other axes make layouts depend on shardings; other hosts must be asked.
        self._possible = len(mesh.axis_names) == 1 and not mesh.is_multi_process
        # One tuple, so that other threads never see a signature with another's repeat.
        self._last: tuple[Hashable, Repeat | None, object] = None, None, None

    def signature(self, values: Values, count: int) -> Hashable | None:
        """Returns what packing depends on, or `None` if that is not quick to tell."""
        if not self._possible:
            return None
        parts: list[Hashable] = [count, jax.default_matmul_precision.value]
        for x in values:
            if isinstance(x, np.ndarray | jax.Array) and x.dtype != object:
                parts.append(x.shape)
            elif isinstance(x, CohortView):
                parts.append((weakref.ref(x.population_data), x.clients.tobytes()))
            elif isinstance(x, HostData) and x.lengths is None and count:
                [arrays], [shapes] = x.parts, x.shapes
                if arrays[0].dtype == object or arrays[0].nbytes * count > _MOST_BYTES:
                    return None
                [shape, *others] = set(shapes or (array.shape for array in arrays))
                if others:
                    return None
                parts.append((shape,))
            else:
                return None
        return tuple(parts)

    def find(self, signature: Hashable | None) -> "Repeat | None":
        """Returns the shortcut for calls with this signature, if there is one."""
        last, repeat, _ = self._last
        return repeat if signature == last else None

    def note(self, signature: Hashable | None, call: Prepared, values: Values) -> None:
        """Records a call that went the long way."""
        if signature is None or signature != self._last[0]:
            self._last = signature, None, None
            return
        owner = weakref.ref(self)

        def forget(_: object) -> None:  # A shortcut must not keep a population's data.
            if (last := owner()) is not None:
                last._last = None, None, None

        cohorts = [value for value in values if isinstance(value, CohortView)]
        watchers = [weakref.ref(cohort.population_data, forget) for cohort in cohorts]
        changes = _changes(call, values, self._mesh)
        repeat = None if changes is None else Repeat(call, changes)
        self._last = signature, repeat, watchers


class Repeat:
    """The operands of an earlier call, and how to put new values among them."""

    def __init__(self, call: Prepared, changes: list[Change]) -> None:
        self._program, self.places, self._changes = call.program, call.places, changes
        operands: list[PyTree] = call.program.operands.flatten(call.inputs)
        for operand, _, _ in changes:
            operands[operand] = None
        self._operands = [
            jax.device_put(x, shape.sharding) if isinstance(x, np.ndarray) else x
            for x, shape in zip(operands, call.program.operands.shapes, strict=True)
        ]
        # The entropy is last, but for the table of slots.
        self._entropy = len(operands) - 1 - (call.inputs.slot_table is not None)

    def __call__(self, values: Values) -> list[PyTree]:
        operands = self._operands.copy()
        for operand, value, convert in self._changes:
            operands[operand] = convert(values[value])
        operands[self._entropy] = packer.entropy()
        return self._program.launch(operands)


def _changes(call: Prepared, values: Values, mesh: Mesh) -> list[Change] | None:
    """Lists the operands that each call makes anew; `None` if that needs the packer."""
    changes: list[Change] = []
    operand = 0
    for i, (value, packed) in enumerate(zip(values, call.inputs.values, strict=True)):
        if not isinstance(value, PerClient):
            if not isinstance(packed, np.ndarray | jax.Array):
                return None
            changes.append((operand, i, lambda x: on_mesh(x, mesh)))
            operand += 1
        elif not isinstance(packed, lowering.RaggedInput):
            return None
        elif isinstance(value, HostData):
            changes.append((operand, i, _filler(packed, call.places, mesh)))
            operand += 1
        elif isinstance(packed.columns[0].rows, jax.Array):
            operand += len(jax.tree.leaves(packed.columns))
        else:
            return None  # A population on the host, whose cohort must not linger.
    return changes


def _filler(
    like: lowering.RaggedInput, places: np.ndarray, mesh: Mesh
) -> Callable[[HostData], np.ndarray]:
    """Returns a function that puts each client's tensor in its row in `like`."""
    shape, dtype = like.columns[0].rows.shape, like.columns[0].rows.dtype
    rows = like.starts[places]
    if not like.replicated:  # The starts count from the part of the client's device.
        devices = mesh.shape[lowering.AXIS]
        rows = rows + places // (len(like.starts) // devices) * (shape[0] // devices)

    def fill(value: HostData) -> np.ndarray:
        column = columns.aligned_empty(shape, dtype)
        column[rows] = value.parts[0]
        return column

    return fill
