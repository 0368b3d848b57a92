"""Describes the installation, and checks one small round against NumPy."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import traceback
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base import compat
from tff_xla._src.frontends.jax import computation
from tff_xla._src.runtime.contexts import dry_run, sync_context
from tff_xla._src.runtime.devices import kernel_check
from tff_xla._src.runtime.execution import xla_options

_PACKAGES = """tff-xla jax jaxlib jax-cuda12-plugin jax-cuda13-plugin libtpu
    federated-language numpy protobuf flax optax orbax-checkpoint keras equinox"""
_WIDTH = 128  # So that the CPU kernels take the products.


def main() -> int:
    """Prints the report, and returns the exit status."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            print(name, importlib.metadata.version(name))
    for name, value in sorted(os.environ.items()):
        if name.startswith(("JAX_", "TFF_XLA_", "XLA_")):
            print(f"{name}={value}")
    try:
        sync_context.set_sync_local_xla_execution_context()
        devices = dry_run.context().devices
        print(f"Devices: {devices.count} of {devices.mesh.devices.flat[0].device_kind}")
        if not compat.is_tested():
            print(f"This JAX is newer than the tested releases, {compat.TESTED}.")
        if devices.options.on_cpu:
            print(kernel_check.status().text)
            print(xla_options.untuned(devices) or "XLA's options and flags are tuned.")
        error = _error_of_a_round()
    except Exception:
        print(f"The self-check failed:\n{traceback.format_exc()}")
        return 1
    verdict = "passed" if error < 1e-4 else "FAILED"
    print(f"The self-check {verdict}: a round differs from NumPy's by {error:.0e}.")
    return int(verdict != "passed")


def _error_of_a_round() -> float:
    """Returns the largest error in a round of FedAvg on uneven clients."""
    rng = np.random.default_rng(0)
    start = rng.random((_WIDTH, _WIDTH), np.float32)
    clients = [
        [rng.random((size, _WIDTH), np.float32) for size in sizes]
        for sizes in ([8, 8, 3], [5], [8, 1])
    ]

    def step(w: Any, x: Any) -> Any:
        return w - 0.01 * x.T @ (x @ w) / x.shape[0]

    weights = fl.TensorType(np.float32, start.shape)
    data = fl.SequenceType(fl.TensorType(np.float32, [None, _WIDTH]))
    train = computation(lambda w, batches: batches.reduce(w, step), weights, data)

    @fl.federated_computation(
        fl.FederatedType(weights, fl.SERVER), fl.FederatedType(data, fl.CLIENTS)
    )
    def one_round(w: fl.Value, data: fl.Value) -> fl.Value:
        return fl.federated_mean(
            fl.federated_map(train, (fl.federated_broadcast(w), data))
        )

    with jax.default_matmul_precision("highest"):
        got = np.asarray(one_round(start, clients))
    want = np.mean([functools.reduce(step, x, start) for x in clients], 0)
    return float(np.abs(got - want).max())
