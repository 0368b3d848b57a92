"""Turns the flat values of a call into the inputs of a lowered plan."""

import itertools
import os
import time
from collections.abc import Sequence

import numpy as np

from tff_xla._src import effects, errors, lowering
from tff_xla._src.client_data import lazy_clients
from tff_xla._src.client_data.per_client import PerClient, PlanValue
from tff_xla._src.compiler import plan as plans
from tff_xla._src.devices import meshes, multihost
from tff_xla._src.packing import assignments, capacities
from tff_xla._src.packing.assignments import Assignment
from tff_xla._src.packing.input_builder import InputBuilder, Request


class Packer:
    """Packs the calls of one plan, in sizes that recur."""

    def __init__(self, plan: plans.Plan, devices: meshes.Devices) -> None:
        self._plan, self._devices = plan, devices
        self._has_pass = any(map(plans.involves_clients, plan.steps))
        # `federated_aggregate` folds the clients in order, so devices get runs of them.
        self.ordered = any(isinstance(step, plans.Aggregate) for step in plan.steps)
        self._stacks = any(getattr(step, "kind", "") == "stack" for step in plan.steps)
        # Left to itself, an accelerator makes its chunks as large as the slots allow.
        self._tight = not devices.options.on_cpu and devices.options.chunk_size is None
        self._capacities = capacities.Capacities(self._tight)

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
            assignment.by_slot(slots), counts, places if self._stacks else None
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
