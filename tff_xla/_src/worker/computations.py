"""One computation of the bridge's, and which of its leaves run here."""

import warnings
from typing import Any

import federated_language as fl
from federated_language.proto import computation_pb2

from tff_xla._src import errors, structures
from tff_xla._src.devices import meshes
from tff_xla._src.execution import invocation
from tff_xla._src.worker import remote, values


class Computation:
    """Plans it on the first call, and again when a leaf turns out not to run here."""

    def __init__(self, proto: bytes, devices: meshes.Devices, ask: remote.Ask) -> None:
        parsed = computation_pb2.Computation.FromString(proto)
        self._computation = fl.framework.ConcreteComputation.from_proto(parsed)
        self._devices, self._ask = devices, ask
        self._failed: dict[str, str] = {}
        self._program: invocation.Program | None = None

    @property
    def parameter_types(self) -> list[fl.Type]:
        return structures.flat_types(self._computation.type_signature.parameter)

    def run(
        self, flat_values: list[Any], count: int
    ) -> tuple[list[Any], list[Warning]]:
        """Returns the encoded atoms of the result, and the warnings to show."""
        self._program = self._program or self._plan(self._failed)
        trial, failed = self._program, self._failed
        while True:
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", errors.FallbackWarning)
                    results = trial.run(flat_values, count)
                break
            except Exception as error:
                found = remote.culprit(error)
                if found is None or found[0] in failed:
                    raise
                failed = failed | dict([found])
                trial = self._plan(failed)
        # Only now: if TensorFlow fails too, the argument was at fault, not the leaf.
        self._program, self._failed = trial, failed
        types = structures.flat_types(self._computation.type_signature.result)
        shown = [w.message for w in caught if not _repeats_the_bridge(w.message)]
        return list(map(values.encode, results, types)), shown  # type: ignore[return-value]

    def _plan(self, failed: dict[str, str]) -> invocation.Program:
        reader = remote.Reader(self._ask, failed)
        return invocation.Program(self._computation, self._devices, reader)


def _repeats_the_bridge(warning: Warning | str) -> bool:
    """The bridge has its own warning for the leaves that it runs."""
    parts = str(warning).count(" is not compiled: ")
    return parts > 0 and parts == str(warning).count(remote.NOT_COMPILED)
