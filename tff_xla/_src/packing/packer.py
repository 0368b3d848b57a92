"""Turns the atoms of a call into the inputs of a lowered plan."""

import itertools
import os
import time
from typing import Any

import numpy as np

from tff_xla._src import effects, errors, lowering
from tff_xla._src.client_data import lazy_clients, per_client
from tff_xla._src.compiler import plan as plans
from tff_xla._src.devices import meshes, multihost
from tff_xla._src.packing import assignments, capacities, input_builder


class Packer:
    """Packs the calls of one plan, in sizes that recur."""

    def __init__(self, plan: plans.Plan, where: meshes.Devices) -> None:
        self._plan, self._devices = plan, where
        self._has_pass = any(map(plans.involves_clients, plan.steps))
        self.ordered = any(isinstance(step, plans.Aggregate) for step in plan.steps)
        self._stacks = any(getattr(step, "kind", "") == "stack" for step in plan.steps)
        # Left to itself, an accelerator makes its chunks as large as the slots allow.
        self._tight = not where.options.on_cpu and where.options.chunk_size is None
        self._capacities = capacities.Capacities(self._tight)

    def pack(
        self, atoms: list[Any], count: int, chunk: int
    ) -> tuple[lowering.Inputs, Any]:
        """Returns the inputs, and the slot of each client, for chunks up to `chunk`."""
        atoms = lazy_clients.loaded(atoms, self._devices.mesh)
        deal = self._deal(atoms, count)
        requests = self._requests(atoms, deal)
        most = max(map(len, deal.hands), default=0)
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
        places = deal.places(slots)
        counts = np.array([len(hand) for hand in deal.hands], np.int32)
        roster = lowering.Roster(
            deal.by_slot(slots), counts, places if self._stacks else None
        )
        return lowering.Inputs(values, roster, entropy()), places

    def _deal(self, atoms: list[Any], count: int) -> assignments.Deal:
        if not self._has_pass:
            return assignments.Deal([])
        work = np.ones(count, np.int64)
        for atom in atoms:
            if isinstance(atom, per_client.PerClient) and atom.lengths is not None:
                work += atom.lengths
        deal = assignments.in_order if self.ordered else assignments.by_work
        if not self._devices.mesh.is_multi_process:
            return deal(work, self._devices.count)
        # A host's clients are fixed first, since only it may have loaded them.
        return assignments.Deal(
            [
                hand + run.start
                for run, size, _ in multihost.shares(self._devices.mesh, count)
                for hand in deal(work[run.start : run.stop], size).hands
            ]
        )

    def _requests(
        self, atoms: list[Any], deal: assignments.Deal
    ) -> list[input_builder.Request]:
        requests = []
        causes: dict[plans.Step, str] = {}
        feeder = input_builder.Feeder(deal, self._devices)
        for index, (var, atom) in enumerate(zip(self._plan.inputs, atoms, strict=True)):
            try:
                requests.append(feeder.request(var, atom, f"input {index}"))
            except errors.NotCompilableError as error:
                causes |= {s: str(error) for s in self._plan.steps if var in s.inputs}
        if causes:
            raise lowering.StepNotCompilableError(causes)
        return requests


def entropy() -> np.ndarray:
    """Returns a call's own random bits, the time, and what came before it."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    words = np.frombuffer(os.urandom(8), np.uint32)
    return np.array(
        [*words, seconds, microseconds, *effects.turns.earlier()], np.uint32
    )
