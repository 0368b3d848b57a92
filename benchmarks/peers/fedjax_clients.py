"""FedJAX's `for_each_client`, with masks and the data on the device."""

import fedjax
import jax
import numpy as np

from benchmarks import by_hand
from benchmarks.models import Weights
from benchmarks.workloads import Round, Workload


def fed_avg(workload: Workload) -> Round:
    padded = workload.padded_clients()
    clients = jax.device_put([list(zip(*parts, strict=True)) for parts in padded])
    sizes = workload.sizes().astype(float).tolist()
    # Outside XLA's loops the usual convolutions are fast.
    sgd = by_hand.masked_sgd(workload, "usual")
    train = fedjax.for_each_client(
        lambda w, _: w, lambda w, batch: sgd(w, *batch), lambda _, w: w
    )

    def step(weights: Weights, ids: np.ndarray) -> Weights:
        results = train(jax.device_put(weights), [(i, clients[i], ()) for i in ids])
        return fedjax.tree_util.tree_mean((w, sizes[i]) for i, w in results)

    return step
