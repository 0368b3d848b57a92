"""Turns the flat values of a call into the inputs of a lowered plan."""

import collections
import itertools
import math
import operator
import os
import time
from collections.abc import Sequence

import numpy as np

from tff_xla._src.base import errors
from tff_xla._src.compiler import lowering
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.passes import effects
from tff_xla._src.runtime.client_data import lazy_clients
from tff_xla._src.runtime.client_data.per_client import PerClient, PlanValue
from tff_xla._src.runtime.devices import meshes, multihost
from tff_xla._src.runtime.packing import assignments
from tff_xla._src.runtime.packing.assignments import Assignment
from tff_xla._src.runtime.packing.input_builder import InputBuilder, Request
from tff_xla._src.values.sequences.columns import power_of_two

_REMEMBERED = 16
_SMALLEST = 4
_HEADROOM = 1.5  # The next cohort is as likely to be larger as smaller.
_FEW_SLOTS = 32  # An accelerator takes little longer for these than for one.
_WORST_WASTE = 16  # Spare room costs memory, but no time: loops stop at real counts.


class Capacities:
    """Remembers the sizes that were used, and uses them again where they suffice."""

    def __init__(self, tight_slots: bool = False, stacks: bool = False) -> None:
        """With `tight_slots`, a spare slot costs time, as a row of a chunk does.

        With `stacks` it costs a little, since the devices exchange all their slots.
        """
        self._tight_slots, self._stacks = tight_slots, stacks
        self._used = collections.deque[tuple[int, ...]](maxlen=_REMEMBERED)

    def cover(self, clients: int, needs: Sequence[int]) -> tuple[int, ...]:
        """Returns a device's slots for `clients`, then a size for each need."""
        needs = [clients, *needs]
        limits = [_WORST_WASTE * power_of_two(max(n, _SMALLEST)) for n in needs]
        sizes = [power_of_two(max(int(n * _HEADROOM), _SMALLEST)) for n in needs]
        if self._tight_slots:  # Most cohorts keep their size, so the first is exact.
            limits[0], sizes[0] = 2 * clients + _FEW_SLOTS, max(clients, 1)
        elif self._stacks:
            sizes[0] = min(sizes[0], _with_spread(clients))
        similar = [used for used in list(self._used) if _at_most(used, limits)]
        if enough := [used for used in similar if _at_most(needs, used)]:
            return min(enough) if self._tight_slots else enough[0]
        if similar:  # Never shrink one size to grow another, or they would take turns.
            last = similar[-1]
            if self._tight_slots and len({sizes[0], *(s[0] for s in similar)}) > 1:
                sizes[0] = _with_spread(max(clients, similar[0][0]))
            sizes = list(map(max, sizes, last))
        self._used.append(tuple(sizes))
        return tuple(sizes)


def _at_most(sizes: Sequence[int], limits: Sequence[int]) -> bool:
    return len(sizes) == len(limits) and all(map(operator.le, sizes, limits))


def _with_spread(count: int) -> int:
    """Under Poisson sampling, hardly a cohort is four standard deviations larger."""
    return count + 4 * math.isqrt(count) + 4


class Packer:
    """Packs the calls of one plan, in sizes that recur."""

    def __init__(self, plan: plans.Plan, devices: meshes.Devices) -> None:
        self._plan, self._devices = plan, devices
        self._has_pass = any(map(plans.involves_clients, plan.steps))
        # `federated_aggregate` folds the clients in order, so devices get runs of them.
        self.ordered = any(isinstance(step, plans.Aggregate) for step in plan.steps)
        self.stacks = any(getattr(step, "kind", "") == "stack" for step in plan.steps)
        # Left to itself, an accelerator makes its chunks as large as the slots allow.
        self._tight = not devices.options.on_cpu and devices.options.chunk_size is None
        self._capacities = Capacities(self._tight, self.stacks)

    def pack(
        self, flat_values: Sequence[PlanValue], count: int, chunk: int
    ) -> tuple[lowering.Inputs, np.ndarray | None]:
        """Returns the inputs, and the slot of each client, for chunks up to `chunk`."""
        flat_values = lazy_clients.loaded(flat_values, self._devices.mesh)
        assignment = self._assignment(flat_values, count)
        requests = self._requests(flat_values, assignment)
        most = max(map(len, assignment.per_device), default=0)
        if self._has_pass and not self._tight:
            most = max(most, chunk)  # Or earlier calls would bound it, and so the bits.
        needs = [need for request in requests for need in request.needs]
        sizes = iter(self._capacities.cover(most, needs))
        slots = next(sizes)
        values = [
            r.make(slots, *itertools.islice(sizes, len(r.needs))) for r in requests
        ]
        if not self._has_pass:
            return lowering.Inputs(values, None, entropy()), None
        places = assignment.places(slots)
        counts = np.array([len(own) for own in assignment.per_device], np.int32)
        slot_table = lowering.SlotTable(
            assignment.by_slot(slots), counts, places if self.stacks else None
        )
        return lowering.Inputs(values, slot_table, entropy()), places

    def _assignment(self, values: list[PlanValue], count: int) -> Assignment:
        if not self._has_pass:
            return Assignment([])
        work = np.ones(count, np.int64)
        for value in values:
            if isinstance(value, PerClient) and value.lengths is not None:
                work += value.lengths
        assign = assignments.in_order if self.ordered else assignments.by_work
        if not self._devices.mesh.is_multi_process:
            return assign(work, self._devices.count)
        # A host's clients are fixed first, since only it may have loaded them.
        return Assignment(
            [
                own + run.start
                for run, size, _ in multihost.shares(self._devices.mesh, count)
                for own in assign(work[run.start : run.stop], size).per_device
            ]
        )

    def _requests(
        self, values: list[PlanValue], assignment: Assignment
    ) -> list[Request]:
        requests = []
        causes: dict[plans.Step, str] = {}
        builder = InputBuilder(assignment, self._devices)
        for i, (var, value) in enumerate(zip(self._plan.inputs, values, strict=True)):
            try:
                requests.append(builder.request(var, value, f"input {i}"))
            except errors.NotCompilableError as error:
                causes |= {s: str(error) for s in self._plan.steps if var in s.inputs}
        if causes:
            raise lowering.StepNotCompilableError(causes)
        return requests


def entropy() -> np.ndarray:
    """Returns a call's own random bits, the time, and the calls and clients so far."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    words = np.frombuffer(os.urandom(8), np.uint32)
    earlier = effects.turns.earlier()
    return np.array([*words, seconds, microseconds, *earlier], np.uint32)
