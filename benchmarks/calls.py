"""Calls that add 1 to a tiny array, so that only the cost of calling is left."""

from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
import numpy as np

import tff_xla
from benchmarks.workloads import Round, Workload


def _repeated(call: Callable[[Any], Any]) -> Round:
    """A round is one call for each id."""

    def step(weights: Any, ids: np.ndarray) -> Any:
        (x,) = weights
        for _ in range(len(ids)):
            x = call(x).block_until_ready()
        return [x]

    return step


def jitted(workload: Workload, *, everywhere: bool) -> Round:
    tff_xla.set_sync_local_xla_execution_context()  # For the same devices.
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("clients",))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    options = {"out_shardings": sharding} if everywhere else {}
    return _repeated(jax.jit(lambda x: x + 1, **options))


def leaf(workload: Workload) -> Round:
    tff_xla.set_sync_local_xla_execution_context()
    x_type = tff_xla.type_of(workload.weights()[0])
    return _repeated(tff_xla.computation(lambda x: x + 1, x_type))


def federated(workload: Workload) -> Round:
    tff_xla.set_sync_local_xla_execution_context()
    x_type = tff_xla.type_of(workload.weights()[0])
    add = tff_xla.computation(lambda x, y: x + y, x_type, np.float32)

    @fl.federated_computation(
        fl.FederatedType(x_type, fl.SERVER), fl.FederatedType(np.float32, fl.CLIENTS)
    )
    def mean(x: Any, ys: Any) -> Any:
        return fl.federated_mean(fl.federated_map(add, (fl.federated_broadcast(x), ys)))

    ones = [1.0] * 8
    return _repeated(lambda x: mean(x, ones))
