"""Runs one of the bridge's computations, with as much of it here as possible."""

import copy
import dataclasses
import warnings

import federated_language as fl
from federated_language.proto import computation_pb2

from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.passes import effects
from tff_xla._src.runtime.client_data import pending
from tff_xla._src.runtime.client_data.per_client import PlanValue
from tff_xla._src.runtime.devices import meshes
from tff_xla._src.runtime.execution import invocation
from tff_xla._src.values import structures
from tff_xla._src.worker import fallbacks, remote, values, wire

Result = tuple[wire.Message, list[Warning | str]]  # With the warnings to show.


class Computation:
    """A computation, and the plan that has worked for it so far.

    Some local computations find out only while they run that they cannot run here.
    The computation is then planned again, with that one left to the bridge.

    `demand` is `"strict"` or `"compiled"` if the user asked for that, or else `None`.
    """

    def __init__(
        self, proto: bytes, devices: meshes.Devices, ask: remote.Ask, demand: str | None
    ) -> None:
        parsed = computation_pb2.Computation.FromString(proto)
        self._computation = fl.framework.ConcreteComputation.from_proto(parsed)
        self.signature: fl.FunctionType = self._computation.type_signature
        self._devices, self._ask, self._demand = devices, ask, demand
        self._failed: dict[str, str] = {}
        self._noted = fallbacks.Fallbacks()
        self._program: invocation.Program | None = None
        self._first: invocation.Program | None = None
        self._tallies: dict[str, effects.turns.Tally] = {}

    def run(
        self, flat_values: list[PlanValue], count: int, unread: bool, build: str
    ) -> Result:
        """Runs it for `count` clients, and encodes the result.

        With `unread`, the result's sequences that the bridge holds stay with it. It may
        stand for several `build`s of the user's, whose seeded ops advance separately.
        """
        trial = self._program or self._first_plan() or self._plan(self._failed)
        failed, tally = self._failed, self._tallies.get(build) or effects.turns.Tally()
        while True:
            self._noted.parts = []
            trial.tally = self._tallies[build] = copy.copy(tally)
            self._program = self._program or (None if trial is self._first else trial)
            try:
                with warnings.catch_warnings(record=True) as caught:
                    results = trial.run(flat_values, count)
                break
            except Exception as error:
                if trial is not self._first:
                    found = remote.origin_of(error)
                    if found is None or found[0] in failed:
                        raise
                    failed = failed | dict([found])
                trial = self._plan(failed)
        # Keep the new plan only once it has worked. If TensorFlow fails too, then the
        # argument was at fault, and the local computation may stay here.
        if trial is not self._first:
            self._program, self._failed = trial, failed
        types = structures.flat_types(self.signature.result)
        results = results if unread else list(map(pending.read, results))
        local_comps = [c for step in trial.plan.steps for c in step.local_comps]
        return {
            "atoms": list(map(values.encode, results, types)),
            "fallbacks": self._noted.parts,
            "idle": len(local_comps) == len(trial.plan.steps) > 0
            and all(c.is_remote for c in local_comps),
        }, [w.message for w in caught]

    def _first_plan(self) -> invocation.Program | None:
        """Leaves the first call to TensorFlow if it has neither clients nor datasets.

        Many such computations are called once, and compiling would never repay.
        """
        if self._tallies or self._demand or self.signature.parameter is None:
            return None
        if remote.has_sequence(self.signature.parameter):  # Most often, so quickly.
            return None
        reader = remote.Reader(self._ask, self._noted, {}, False, False, is_trial=True)
        program = self._program_of(reader)
        signatures = (c.signature for s in program.plan.steps for c in s.local_comps)
        types = [t for x in signatures for t in (x.parameter, x.result)]
        has_clients = any(map(plans.involves_clients, program.plan.steps))
        if not has_clients and not any(map(remote.has_sequence, types)):
            self._first = program
        return self._first

    def _plan(self, failed: dict[str, str]) -> invocation.Program:
        reader = remote.Reader(self._ask, self._noted, failed)
        if self.signature.parameter is None and self._demand != "compiled":
            # Such a computation, like `initialize`, runs too seldom to repay compiling.
            program = self._program_of(
                dataclasses.replace(reader, compiles=False, checks=bool(self._demand))
            )
            if not any(map(plans.involves_clients, program.plan.steps)):
                return program
        return self._program_of(reader)

    def _program_of(self, reader: remote.Reader) -> invocation.Program:
        return invocation.Program(
            self._computation, self._devices, reader, warn=self._noted.note_steps
        )
