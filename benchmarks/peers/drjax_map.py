"""DrJAX: every client padded to the longest, rounded up to a power of two."""

from typing import Any

import drjax
import jax
import numpy as np

from benchmarks import by_hand
from benchmarks.models import Weights
from benchmarks.workloads import Round, Workload


def fed_avg(workload: Workload) -> Round:
    clients, sgd = workload.padded_clients(), by_hand.masked_sgd(workload)

    def client(weights: Weights, data: Any) -> tuple[Weights, jax.Array]:
        local, _ = jax.lax.scan(lambda w, batch: (sgd(w, *batch), None), weights, data)
        size = data[2].sum()
        return jax.tree.map(lambda new, old: size * (new - old), local, weights), size

    @jax.jit
    @drjax.program(placements={"clients": workload.cohort})
    def run(weights: Weights, data: Any) -> Weights:
        changes = drjax.map_fn(client, (drjax.broadcast(weights), data))
        total, n = drjax.reduce_sum(changes)
        return jax.tree.map(lambda w, t: w + t / n, weights, total)

    def step(weights: Weights, ids: np.ndarray) -> Weights:
        longest = 1 << (max(len(clients[i][0]) for i in ids) - 1).bit_length()
        data = [
            np.zeros((len(ids), longest, *a.shape[1:]), a.dtype) for a in clients[0]
        ]
        for row, i in enumerate(ids):
            for dense, part in zip(data, clients[i], strict=True):
                dense[row, : len(part)] = part
        return run(weights, data)

    return step
