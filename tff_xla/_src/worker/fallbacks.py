"""The parts of a call that were not compiled. The bridge puts them into words."""

import weakref

from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.runtime.execution.plan_runner import Causes
from tff_xla._src.worker import wire

IN_BRIDGE = "it runs in the user's TensorFlow"  # A cause that is noted where it runs.


class Fallbacks:
    """Collects them for one computation, call by call."""

    def __init__(self) -> None:
        # By which the bridge knows each local computation; 0 if it gave none.
        self.numbers = weakref.WeakKeyDictionary[LocalComputation, int]()
        self.parts: list[wire.Message] = []

    def note_refused(
        self, name: str, number: int, cause: str, per_client: bool
    ) -> None:
        """Notes a local computation that the worker cannot run at all."""
        self._note(name, number, cause, per_client, "refused")

    def note_steps(self, causes: Causes) -> None:
        """Notes the steps that XLA cannot express."""
        for step, cause in causes.items():
            if IN_BRIDGE in cause:
                continue
            number, kind = 0, "stepwise"
            if isinstance(step, plans.Call):
                number = self.numbers.get(step.local_comp, 0)
                kind = "untraced" if step.local_comp.elsewhere else kind
            elif isinstance(step, plans.Aggregate):
                name = step.accumulate.name  # A lambda has the name of what it calls.
                found = {n for comp, n in self.numbers.items() if comp.name == name}
                number = found.pop() if len(found) == 1 else 0
            self._note(step.name, number, cause, plans.involves_clients(step), kind)

    def _note(
        self, name: str, number: int, cause: str, per_client: bool, kind: str
    ) -> None:
        part = {"name": name, "number": number, "cause": cause, "kind": kind}
        part["per_client"] = per_client
        if part not in self.parts:
            self.parts.append(part)
