"""The algorithms. Each says what a client does, and `Process` does the rest."""

import jax
import jax.numpy as jnp
import optax

from tff_xla.learning import _checks
from tff_xla.learning._aggregators.aggregators import AggregatorLike, is_finite, mean
from tff_xla.learning._algorithms import client_update
from tff_xla.learning._algorithms.client_update import (
    Algorithm,
    Batching,
    BroadcastMessage,
    ClientOutput,
)
from tff_xla.learning._algorithms.optimizers import ClientOptimizer, Optimizer
from tff_xla.learning._algorithms.process import Process
from tff_xla.learning._federated import Dataset, PyTree
from tff_xla.learning._models import Model, metric_axes

_REPLACE = optax.sgd(1.0)  # Moves the server's weights to the clients' mean.


def fed_avg(
    model: Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer = _REPLACE,
    *,
    batch_size: int | None,
    epochs: int = 1,
    shuffle: bool = True,
    aggregator: AggregatorLike = None,
) -> Process:
    """FedAvg (McMahan et al., 2017), with any optimizers (Reddi et al., 2021).

    In a round, each client trains the server's weights on its own data. The server
    then moves its weights along the aggregate of the clients' changes.

    Args:
        model: What to train.
        client_optimizer: An optax optimizer. It starts afresh on each client in each
            round, with new keys if it has any. For a schedule over rounds, pass a
            function from the round, from 0 on, to an optimizer.
        server_optimizer: Its gradient is the aggregate of the clients' changes,
            negated. The default, `optax.sgd(1.0)`, takes over the clients' weights.
            With momentum this is FedAvgM; with Adam, FedAdam; and so on.
        batch_size: The examples in a step; the last batch of an epoch may be short.
            `None` says that the clients hold batches, and not single examples.
        epochs: How often each client goes through its data in a round.
        shuffle: Whether each epoch has a new random order.
        aggregator: Combines the clients' changes. By default it is their mean,
            weighted by the clients' numbers of examples.

    Returns:
        A `Process`, to pass to `train` or to run round by round.

    >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
    >>> process = learning.fed_avg(model, optax.sgd(0.5), batch_size=1, shuffle=False)
    >>> state, metrics = process.next(process.initialize(), [[1.0], [3.0]])
    >>> float(state.params)
    1.0
    """
    batching = Batching(batch_size, epochs, shuffle)
    descend = client_update.local_training(model, client_optimizer, batching)

    def train(
        message: BroadcastMessage, data: Dataset, key: jax.Array, _: None
    ) -> ClientOutput:
        return descend(message, data, key)[0]

    algorithm = Algorithm(train, batching.settings("fed_avg"))
    return Process(model, algorithm, server_optimizer, aggregator)


def fed_prox(
    model: Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer = _REPLACE,
    *,
    mu: float,
    batch_size: int | None,
    epochs: int = 1,
    shuffle: bool = True,
    aggregator: AggregatorLike = None,
) -> Process:
    """FedProx (Li et al., 2020): `fed_avg` that keeps the clients near the server.

    Each client minimises its loss plus `mu / 2 * |w - w_server|**2`. The reported loss
    leaves that term out.

    Args:
        model: What to train.
        client_optimizer: As for `fed_avg`.
        server_optimizer: As for `fed_avg`.
        mu: How strongly a client is pulled back; at least 0, which gives `fed_avg`.
        batch_size: As for `fed_avg`.
        epochs: As for `fed_avg`.
        shuffle: As for `fed_avg`.
        aggregator: As for `fed_avg`.

    Returns:
        A `Process`, to pass to `train` or to run round by round.

    >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
    >>> process = learning.fed_prox(
    ...     model, optax.sgd(0.5), mu=1.0, batch_size=1, shuffle=False
    ... )
    >>> state, metrics = process.next(process.initialize(), [[4.0, 4.0]])
    >>> float(state.params)  # With `mu=0` it would be 3.
    2.0
    """
    batching, mu = Batching(batch_size, epochs, shuffle), _checks.within("mu", mu)
    descend = client_update.local_training(model, client_optimizer, batching)

    def train(
        message: BroadcastMessage, data: Dataset, key: jax.Array, _: None
    ) -> ClientOutput:
        def pulled_back(grads: PyTree, params: PyTree) -> PyTree:
            start = message.weights.params
            return jax.tree.map(lambda g, w, s: g + mu * (w - s), grads, params, start)

        return descend(message, data, key, pulled_back)[0]

    algorithm = Algorithm(train, batching.settings("fed_prox", mu=mu))
    return Process(model, algorithm, server_optimizer, aggregator)


def scaffold(
    model: Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer = _REPLACE,
    *,
    population_size: int,
    batch_size: int | None,
    epochs: int = 1,
    shuffle: bool = True,
    aggregator: AggregatorLike = None,
) -> Process:
    """SCAFFOLD (Karimireddy et al., 2020): `fed_avg` corrected by control variates.

    A client's variate is the mean of its gradients in its last round, which under
    plain SGD is the paper's option II. Each local step adds the difference between the
    population's mean variate and the client's, so that clients drift apart less.

    Args:
        model: What to train.
        client_optimizer: As for `fed_avg`.
        server_optimizer: As for `fed_avg`.
        population_size: The number of clients that the cohorts are drawn from.
        batch_size: As for `fed_avg`.
        epochs: As for `fed_avg`.
        shuffle: As for `fed_avg`.
        aggregator: Combines the clients' changes. By default it is their unweighted
            mean, as in the paper.

    Returns:
        A `Process`, whose cohorts need ids. Its state has the clients' variates in
        `clients`, and their mean over the population in `shared`.

    >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
    >>> process = learning.scaffold(
    ...     model, optax.sgd(0.5), population_size=2, batch_size=1, shuffle=False
    ... )
    >>> state, metrics = process.next(process.initialize(), {"ann": [4.0]})
    >>> state.clients.ids, float(state.shared)
    (('ann',), -2.0)
    """
    batching = Batching(batch_size, epochs, shuffle)
    size = _checks.count("population_size", population_size)
    descend = client_update.local_training(model, client_optimizer, batching)

    def train(
        message: BroadcastMessage, data: Dataset, key: jax.Array, variate: PyTree
    ) -> ClientOutput:
        drift = client_update.difference(message.shared, variate)

        def corrected(grads: PyTree, params: PyTree) -> PyTree:
            return jax.tree.map(lambda g, d: (g + d).astype(g.dtype), grads, drift)

        output, gradient = descend(message, data, key, corrected, keep_mean=True)
        # A client that has no data, or has diverged, keeps its variate.
        usable = (output.weight > 0) & is_finite(gradient)
        new = jax.tree.map(lambda g, c: jnp.where(usable, g, c), gradient, variate)
        delta = jax.tree.map(lambda x: x / size, client_update.difference(new, variate))
        return output._replace(shared=delta, client_state=new)

    zeros = jax.tree.map(jnp.zeros_like, client_update.promoted(model.params))
    settings = batching.settings("scaffold", population_size=size)
    aggregator = aggregator or mean(weighted=False)
    algorithm = Algorithm(train, settings, shared=zeros, client_state=zeros)
    return Process(model, algorithm, server_optimizer, aggregator)


def fed_sgd(
    model: Model,
    server_optimizer: Optimizer,
    *,
    batch_size: int | None,
    aggregator: AggregatorLike = None,
) -> Process:
    """FedSGD: each client sends the gradient of its mean loss, and takes no step.

    Args:
        model: What to train.
        server_optimizer: An optax optimizer, which gets the aggregate of the gradients.
        batch_size: How many examples a client works on at once. `None` says that the
            clients hold batches, and not single examples.
        aggregator: Combines the gradients. By default it is their mean, weighted by
            the clients' numbers of examples.

    Returns:
        A `Process`, to pass to `train` or to run round by round.

    >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
    >>> process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1)
    >>> state, metrics = process.next(process.initialize(), [[1.0], [3.0]])
    >>> float(state.params)
    2.0
    """
    batching, layouts = Batching(batch_size), model._metric_layouts(training=True)

    def gradient(
        message: BroadcastMessage, data: Dataset, key: jax.Array, _: None
    ) -> ClientOutput:
        def step(carry: PyTree, batch: PyTree, key: jax.Array) -> PyTree:
            total, state, totals = carry
            weights = message.weights._replace(state=state)
            size = client_update.size_of(batch)
            grads, (metrics, state) = client_update.gradient(model, weights, batch, key)
            grads = client_update.promoted(grads)
            total = jax.tree.map(lambda t, g: t + g * size, total, grads)
            return total, state, totals.add(metric_axes.means(metrics, layouts), size)

        params, state, _ = message.weights
        zeros = jax.tree.map(jnp.zeros_like, client_update.promoted(params))
        start = zeros, state, client_update.Totals.zero(layouts)
        total, state, totals = batching.reduce(data, key, start, step)[0]
        update = jax.tree.map(lambda t: t / jnp.maximum(totals.examples, 1), total)
        return ClientOutput(update, totals.examples.astype(float), state, totals)

    algorithm = Algorithm(gradient, batching.settings("fed_sgd"))
    return Process(model, algorithm, server_optimizer, aggregator)
