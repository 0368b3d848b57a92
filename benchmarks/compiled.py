"""FedAvg on tff_xla, written as in the README: no masks and no tuning."""

from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from benchmarks.models import Losses, example_losses, losses_of
from benchmarks.workloads import LEARNING_RATE, Round, TextWorkload, Workload


def fed_avg(
    weights: Any,
    features: tuple[int, ...],
    losses: Losses = example_losses,
    *,
    text: bool = False,
    rate: float = LEARNING_RATE,
) -> Callable[[Any, Any], Any]:
    """Returns the round for a model like `weights`."""
    model_type = tff_xla.type_of(weights)
    x_type = fl.TensorType(np.int32 if text else np.float32, [None, *features])
    y_type = x_type if text else fl.TensorType(np.int32, [None])
    data_type = fl.SequenceType((x_type, y_type))

    @tff_xla.computation(model_type, data_type)
    def train(model: Any, batches: Any) -> Any:
        def step(state: Any, batch: Any) -> Any:
            model, seen = state
            grads = jax.grad(lambda w: losses(w, *batch).mean())(model)
            model = jax.tree.map(lambda w, g: w - rate * g, model, grads)
            return model, seen + batch[1].shape[0]

        return batches.reduce((model, jnp.float32(0)), step)

    @fl.federated_computation(
        fl.FederatedType(model_type, fl.SERVER), fl.FederatedType(data_type, fl.CLIENTS)
    )
    def round_(model: Any, data: Any) -> Any:
        trained, seen = fl.federated_map(train, (fl.federated_broadcast(model), data))
        return fl.federated_mean(trained, seen)

    return round_


def fed_avg_of(workload: Workload) -> Any:
    text = isinstance(workload, TextWorkload)
    return fed_avg(
        workload.weights(),
        workload.features,
        losses_of(workload),
        text=text,
        rate=workload.learning_rate,
    )


def population_of(workload: Workload) -> tff_xla.Population:
    return tff_xla.Population(map(workload.batches, workload.each_client()))


def from_population(workload: Workload) -> Round:
    run, population = fed_avg_of(workload), population_of(workload)
    return lambda weights, ids: run(weights, population[ids])


def from_lists(workload: Workload) -> Round:
    run = fed_avg_of(workload)
    clients = list(map(workload.batches, workload.clients()))
    return lambda weights, ids: run(weights, [clients[i] for i in ids])


def in_context(workload: Workload, *, lists: bool = False, devices: int = 0) -> Round:
    """Sets a context, on so many `devices` if given, and returns the round."""
    tff_xla.set_sync_local_xla_execution_context()  # It starts JAX, as for a user.
    if devices:
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("clients",))
        tff_xla.set_sync_local_xla_execution_context(mesh=mesh)
    return from_lists(workload) if lists else from_population(workload)
