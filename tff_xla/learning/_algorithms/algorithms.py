"""The algorithms. Each is what a client does, in plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators
from tff_xla.learning._aggregators.aggregators import Aggregator
from tff_xla.learning._algorithms import client_update, optimizers
from tff_xla.learning._algorithms.process import (
    Algorithm,
    Process,
    Report,
    Task,
    difference,
    widened,
)
from tff_xla.learning._models import metric_axes, model
from tff_xla.learning._models.model import Model

Optimizer: TypeAlias = optax.GradientTransformation
ClientOptimizer: TypeAlias = Optimizer | Callable[[jax.Array], Optimizer]

_REPLACE = optax.sgd(1.0)  # Moves the server's weights to the clients' mean.


def fed_avg(
    model: Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer = _REPLACE,
    *,
    batch_size: int | None,
    epochs: int = 1,
    shuffle: bool = True,
    aggregator: Aggregator | None = None,
) -> Process:
    """FedAvg (McMahan et al., 2017), with any optimizers (Reddi et al., 2021).

    Args:
        model: What to train.
        client_optimizer: It starts afresh on each client in each round, with new keys
            if it has any. For a schedule over rounds, pass a function from the round,
            from 0 on, to an optimizer.
        server_optimizer: Its gradient is the aggregate of the clients' changes,
            negated. With momentum this is FedAvgM; with Adam, FedAdam; and so on.
        batch_size: The last batch of an epoch may be short. `None` says that the
            clients hold batches, and not single examples.
        epochs: The passes of each client over its data.
        shuffle: Whether each pass has a new random order.
        aggregator: By default the mean, weighted by the clients' numbers of examples.
    """
    passes = client_update.Epochs(batch_size, epochs, shuffle)
    descend = _descent(model, client_optimizer, passes)

    def train(task: Task, data: Any, key: jax.Array, own: None) -> Report:
        return descend(task, data, key, lambda grads, params: grads)[0]

    algorithm = Algorithm(train, _settings("fed_avg", passes))
    return Process(model, algorithm, server_optimizer, aggregator or aggregators.mean())


def fed_prox(
    model: Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer = _REPLACE,
    *,
    mu: float,
    batch_size: int | None,
    epochs: int = 1,
    shuffle: bool = True,
    aggregator: Aggregator | None = None,
) -> Process:
    """FedProx (Li et al., 2020): `fed_avg` with `mu / 2 * |w - w_server|**2` added.

    The reported loss leaves that term out.
    """
    passes, mu = (
        client_update.Epochs(batch_size, epochs, shuffle),
        _checks.within("mu", mu),
    )
    descend = _descent(model, client_optimizer, passes)

    def train(task: Task, data: Any, key: jax.Array, own: None) -> Report:
        def pulled_back(grads: Any, params: Any) -> Any:
            start = task.weights.params
            return jax.tree.map(lambda g, w, s: g + mu * (w - s), grads, params, start)

        return descend(task, data, key, pulled_back)[0]

    algorithm = Algorithm(train, _settings("fed_prox", passes, mu=mu))
    return Process(model, algorithm, server_optimizer, aggregator or aggregators.mean())


def scaffold(
    model: Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer = _REPLACE,
    *,
    population_size: int,
    batch_size: int | None,
    epochs: int = 1,
    shuffle: bool = True,
    aggregator: Aggregator | None = None,
) -> Process:
    """SCAFFOLD (Karimireddy et al., 2020): `fed_avg` corrected by control variates.

    A client's variate is the mean of its gradients in its last round, which under
    plain SGD is the paper's option II. It is kept in `state.clients`, and the mean
    over all `population_size` clients in `state.shared`. As in the paper, the updates
    are unweighted by default.
    """
    passes = client_update.Epochs(batch_size, epochs, shuffle)
    size = _checks.count("population_size", population_size)
    descend = _descent(model, client_optimizer, passes)

    def train(task: Task, data: Any, key: jax.Array, own: Any) -> Report:
        drift = difference(task.shared, own)

        def corrected(grads: Any, params: Any) -> Any:
            return jax.tree.map(lambda g, d: (g + d).astype(g.dtype), grads, drift)

        report, gradient = descend(task, data, key, corrected, keep_mean=True)
        usable = (report.weight > 0) & aggregators.is_finite(gradient)
        new = jax.tree.map(lambda g, c: jnp.where(usable, g, c), gradient, own)
        change = jax.tree.map(lambda x: x / size, difference(new, own))
        return report._replace(shared=change, own=new)

    zeros = jax.tree.map(jnp.zeros_like, widened(model.params))
    settings = _settings("scaffold", passes, population_size=size)
    aggregator = aggregator or aggregators.mean(weighted=False)
    algorithm = Algorithm(train, settings, shared=zeros, own=zeros)
    return Process(model, algorithm, server_optimizer, aggregator)


def fed_sgd(
    model: Model,
    server_optimizer: Optimizer,
    *,
    batch_size: int | None,
    aggregator: Aggregator | None = None,
) -> Process:
    """FedSGD: each client sends the gradient of its mean loss, taken batch by batch."""
    passes, layouts = (
        client_update.Epochs(batch_size),
        model._metric_layouts(training=True),
    )

    def gradient(task: Task, data: Any, key: jax.Array, own: None) -> Report:
        def step(carry: Any, batch: Any, key: jax.Array) -> Any:
            total, state, totals = carry
            weights, size = (
                task.weights._replace(state=state),
                client_update.size_of(batch),
            )
            grads, (metrics, state) = _gradient(model, weights, batch, key)
            total = jax.tree.map(lambda t, g: t + g * size, total, widened(grads))
            return total, state, totals.add(metric_axes.means(metrics, layouts), size)

        zeros = jax.tree.map(jnp.zeros_like, widened(task.weights.params))
        start = zeros, task.weights.state, client_update.Totals.zero(layouts)
        (total, state, totals), _ = passes.reduce(data, key, start, step)
        mean = jax.tree.map(lambda t: t / jnp.maximum(totals.examples, 1), total)
        return Report(mean, totals.examples.astype(float), state, totals)

    algorithm = Algorithm(gradient, _settings("fed_sgd", passes))
    return Process(model, algorithm, server_optimizer, aggregator or aggregators.mean())


def _descent(
    model: Model, optimizer: ClientOptimizer, passes: client_update.Epochs
) -> Callable[..., tuple[Report, Any]]:
    """Returns local training, whose steps follow `adjust(grads, params)`.

    Beside its report it returns, with `keep_mean`, the mean of the plain gradients.
    """
    layouts = model._metric_layouts(training=True)
    scheduled: Any = (
        optimizer if _checks.takes_round(optimizer) else lambda _: optimizer
    )

    def descend(
        task: Task, data: Any, key: jax.Array, adjust: Any, keep_mean: bool = False
    ) -> tuple[Report, Any]:
        local = _checks.optimizer("client_optimizer", scheduled(task.round))

        def step(carry: Any, batch: Any, key: jax.Array) -> Any:
            params, state, moments, totals, total = carry
            weights = task.weights._replace(params=params, state=state)
            if optimizers.takes_examples(moments):
                given, metrics = _example_gradients(model, weights, batch, key, layouts)
                grads, metrics = jax.tree.map(lambda x: x.mean(0), (given, metrics))
            else:
                grads, (metrics, state) = _gradient(model, weights, batch, key)
                given, metrics = grads, metric_axes.means(metrics, layouts)
            change, moments = local.update(adjust(given, params), moments, params)
            total = jax.tree.map(jnp.add, total, grads) if keep_mean else None
            totals = totals.add(metrics, client_update.size_of(batch))
            return optax.apply_updates(params, change), state, moments, totals, total

        first, state, _ = task.weights
        total = jax.tree.map(jnp.zeros_like, widened(first)) if keep_mean else None
        # The steps and evaluation take the streams up to 2.
        moments = optimizers.start(local, first, jax.random.fold_in(key, 3))
        start = first, state, moments, client_update.Totals.zero(layouts), total
        (last, state, _, totals, total), steps = passes.reduce(data, key, start, step)
        weight = (totals.examples // passes.epochs).astype(float)
        mean = jax.tree.map(lambda x: x / jnp.maximum(steps, 1), total)
        return Report(difference(first, last), weight, state, totals), mean

    return descend


def _gradient(model: Model, weights: model.Weights, batch: Any, key: jax.Array) -> Any:
    def loss(params: Any) -> Any:
        return model._forward(weights._replace(params=params), batch, key, True)

    grads, rest = jax.grad(loss, has_aux=True)(weights.params)
    return jax.tree.map(jnp.conj, grads), rest  # Complex weights descend along this.


def _example_gradients(
    model: Model,
    weights: model.Weights,
    batch: Any,
    key: jax.Array,
    layouts: dict[str, metric_axes.Layout],
) -> Any:
    """Returns the gradient and the metrics of each example, as a batch of its own."""
    if jax.tree.leaves(weights.state):
        raise ValueError(
            "`client_optimizer` takes a gradient for each example, so the model can "
            "have no state. Use group norm or layer norm for batch norm."
        )

    def one(example: Any, place: jax.Array) -> Any:
        alone = jax.tree.map(lambda x: x[None], example)
        own = jax.random.fold_in(key, place)
        grads, (metrics, _) = _gradient(model, weights, alone, own)
        return grads, metric_axes.means(metrics, layouts)

    return jax.vmap(one)(batch, jnp.arange(jax.tree.leaves(batch)[0].shape[0]))


def _settings(name: str, passes: client_update.Epochs, **more: Any) -> dict[str, Any]:
    return {"algorithm": name, **dataclasses.asdict(passes), **more}
