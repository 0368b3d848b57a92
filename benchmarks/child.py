"""A process that holds one system, and runs rounds of it when it is asked to."""

import contextlib
import importlib.metadata
import os
import pkgutil
import platform
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.systems import System
from benchmarks.workloads import Outcome, Workload

_PACKAGES = ("jax", "flax", "tensorflow", "torch")
_SIMULATORS = ("tff_xla", "tensorflow_federated", "drjax", "fedjax", "pfl")


class Contestant:
    """Its answers hold only built-in types, since the two sides' NumPys may differ."""

    def set_up(self, system: System, workload: Workload) -> float:
        factory = pkgutil.resolve_name(f"benchmarks.{system.factory}")
        self._system, self._workload = system, workload
        self._weights, self._losses = workload.weights(), []
        start = time.perf_counter()
        self._step = factory(workload, **system.options)
        return time.perf_counter() - start

    def run_rounds(self, numbers: range) -> list[float]:
        return [self._run_round(number) for number in numbers]

    def _run_round(self, number: int) -> float:
        ids = self._workload.cohort_ids(number)
        start = time.perf_counter()
        self._weights = self._step(self._weights, ids)
        if isinstance(self._weights, Outcome):
            self._weights, loss = self._weights
            self._losses.append(loss)
        for w in self._weights:
            if hasattr(w, "block_until_ready"):
                w.block_until_ready()
        return time.perf_counter() - start

    def weights(self) -> bytes:
        arrays = [w.cpu() if hasattr(w, "cpu") else w for w in self._weights]
        return b"".join(np.asarray(w, np.float32).tobytes() for w in arrays)

    def facts(self) -> dict[str, Any]:
        versions = {}
        for name in sys.modules.keys() & {*_PACKAGES, *_SIMULATORS}:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
        versions["python"] = platform.python_version()
        return {"versions": versions, "losses": self._losses, **self._device()}

    def _device(self) -> dict[str, Any]:
        first = self._weights[0]
        if hasattr(first, "devices"):
            devices = list(first.devices())
            peaks = [
                (d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in devices
            ]
            return {
                "device": devices[0].device_kind,
                "devices": len(devices),
                "device_bytes": max(peaks),
            }
        if getattr(first, "is_cuda", False):
            cuda = sys.modules["torch"].cuda
            return {
                "device": cuda.get_device_name(),
                "device_bytes": cuda.max_memory_allocated(),
            }
        # TFF's workers do not say where they run.
        return {} if self._system.environment == "tff" else {"device": "cpu"}


def serve(connection: Connection) -> None:
    contestant = Contestant()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(("ok", getattr(contestant, method)(*arguments)))
        except ModuleNotFoundError as error:
            connection.send(("missing", str(error)))
        except Exception:
            connection.send(("failed", traceback.format_exc()))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)  # Or a worker would hide our death.
    serve(Connection(int(sys.argv[1])))
