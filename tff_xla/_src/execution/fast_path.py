"""A call that is laid out like the one before it is not dealt and packed again."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src import lowering
from tff_xla._src.client_data import per_client
from tff_xla._src.execution import executable
from tff_xla._src.packing import packer
from tff_xla._src.sequences import columns

_MOST_BYTES = 2**16  # Of one input's members. Beyond it, the copy is the cost.


class Last:
    """Remembers a plan's last call, and makes a shortcut when the next is like it."""

    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self._mesh = mesh
        # Other axes make layouts depend on shardings; other hosts must be asked.
        self._possible = len(mesh.axis_names) == 1 and not mesh.is_multi_process
        self._last: tuple[Hashable, Repeat | None, Any] = None, None, None

    def signature(self, values: Sequence[Any], count: int) -> Hashable | None:
        return _signature(values, count) if self._possible else None

    def find(self, signature: Hashable | None) -> "Repeat | None":
        last, repeat, _ = self._last
        return repeat if signature == last else None

    def note(
        self,
        signature: Hashable | None,
        program: executable.Executable,
        inputs: lowering.Inputs,
        places: Any,
        values: Sequence[Any],
    ) -> None:
        if signature is None or signature != self._last[0]:
            self._last = signature, None, None
            return
        owner = weakref.ref(self)

        def forget(_: Any) -> None:  # A shortcut must not keep a population's data.
            if (last := owner()) is not None:
                last._last = None, None, None

        cohorts = [
            value for value in values if isinstance(value, per_client.CohortView)
        ]
        watchers = [weakref.ref(cohort.population_data, forget) for cohort in cohorts]
        repeat = _record(program, inputs, places, values, self._mesh)
        self._last = signature, repeat, watchers


def _signature(values: Sequence[Any], count: int) -> Hashable | None:
    """Returns what packing depends on, or `None` if that is not quick to tell."""
    parts: list[Hashable] = [count, jax.default_matmul_precision.value]
    for value in values:
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            parts.append(value.shape)
        elif isinstance(value, per_client.CohortView):
            parts.append((weakref.ref(value.population_data), value.clients.tobytes()))
        elif isinstance(value, per_client.HostData) and value.lengths is None and count:
            [members], [shapes] = value.parts, value.shapes
            if members[0].dtype == object or members[0].nbytes * count > _MOST_BYTES:
                return None
            [shape, *others] = set(shapes or (x.shape for x in members))
            if others:
                return None
            parts.append((shape,))
        else:
            return None
    return tuple(parts)


@dataclasses.dataclass(frozen=True)
class Repeat:
    """The operands of an earlier call, and how to put new values among them."""

    program: executable.Executable
    places: Any
    operands: list[Any]
    changing: list[tuple[int, int, Callable[[Any], Any]]]  # Operand, atom, conversion.
    entropy: int

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        operands = self.operands.copy()
        for operand, value, convert in self.changing:
            operands[operand] = convert(values[value])
        operands[self.entropy] = packer.entropy()
        return self.program.launch(operands)


def _record(
    program: executable.Executable,
    inputs: lowering.Inputs,
    places: Any,
    values: Sequence[Any],
    mesh: jax.sharding.Mesh,
) -> Repeat | None:
    """Returns the shortcut for calls with the signature of `atoms`, if there is one."""
    operands, changing = program.operands.flatten(inputs), []
    number = 0
    for index, (flat_value, value) in enumerate(
        zip(values, inputs.values, strict=True)
    ):
        if not isinstance(flat_value, per_client.PerClient):
            if not isinstance(value, np.ndarray | jax.Array):
                return None
            changing.append((number, index, lambda x: executable.on_mesh(x, mesh)))
            number += 1
        elif not isinstance(value, lowering.RaggedInput):
            return None
        elif isinstance(flat_value, per_client.HostData):
            changing.append((number, index, _filler(value, places, mesh)))
            number += 1
        elif isinstance(value.columns[0].rows, jax.Array):
            number += len(jax.tree.leaves(value.columns))
        else:
            return None  # A population on the host, whose cohort must not linger.
    for operand, _, _ in changing:
        operands[operand] = None
    shapes = program.operands.shapes
    operands = [
        jax.device_put(x, shape.sharding) if isinstance(x, np.ndarray) else x
        for x, shape in zip(operands, shapes, strict=True)
    ]
    entropy = len(operands) - 1 - (inputs.slot_table is not None)
    return Repeat(program, places, operands, changing, entropy)


def _filler(
    pool: lowering.RaggedInput, places: np.ndarray, mesh: jax.sharding.Mesh
) -> Callable[[per_client.HostData], np.ndarray]:
    """Returns a function that puts each client's tensor in the row it has in `pool`."""
    shape, dtype = pool.columns[0].rows.shape, pool.columns[0].rows.dtype
    rows = pool.starts[places]
    if not pool.replicated:
        devices = mesh.shape[lowering.AXIS]
        rows = rows + places // (len(pool.starts) // devices) * (shape[0] // devices)

    def fill(value: per_client.HostData) -> np.ndarray:
        column = columns.aligned_empty(shape, dtype)
        column[rows] = value.parts[0]
        return column

    return fill
