"""The round that the algorithms share, and the `Process` that runs it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators, mechanisms
from tff_xla.learning._algorithms import client_update, lifetimes, optimizers, sampling
from tff_xla.learning._data import client_ids, store
from tff_xla.learning._federated import apply, round_keys
from tff_xla.learning._models import finiteness, model


class State(NamedTuple):
    """All that changes from round to round."""

    round: Any  # How many rounds have run.
    seed: Any
    params: Any
    model_state: Any
    optimizer: Any
    aggregator: Any
    shared: Any  # The algorithm's own state at the server,
    clients: Any  # and a `ClientStore` of that at the clients, or `None`.


class Task(NamedTuple):
    """What the server sends to each client."""

    round: Any
    weights: model.Weights
    shared: Any


class Report(NamedTuple):
    """What a client makes of it."""

    update: Any  # The server's optimizer takes the aggregate of these as a gradient.
    weight: Any
    model_state: Any
    totals: client_update.Totals
    shared: Any = None  # The sum of these is added to the server's.
    own: Any = None  # It stays with the client.


class Algorithm(NamedTuple):
    """What sets one process apart from another."""

    work: Callable[[Task, Any, jax.Array, Any], Report]  # Of data, a key, own state.
    settings: dict[str, Any]  # A run only resumes with the same.
    shared: Any = None
    own: Any = None


class Process:
    """A training algorithm, as `fed_avg` and its like return it.

    Attributes:
        round: The federated computation of a round, for `explain` and `to_jax`. From
            `arguments(...)` it returns the state, the metrics, and the clients' states.
        settings: The algorithm's name and its plain arguments.
    """

    def __init__(
        self,
        model: model.Model,
        algorithm: Algorithm,
        optimizer: optax.GradientTransformation,
        aggregator: aggregators.Aggregator,
    ) -> None:
        if not jax.tree.leaves(model.params):
            raise ValueError("The model has no weights to train.")
        self._model, self._algorithm = model, algorithm
        self._optimizer = optimizers.for_server(optimizer, model.params)
        self._aggregator = aggregators.checked("aggregator", aggregator)
        self._start_aggregator = tff_xla.capture(self._aggregator.initialize)
        self._owner = lifetimes.Owner()
        started: list[mechanisms.Mechanism] = []
        traced: list[mechanisms.Mechanism] = []
        with mechanisms.listening(started.append):
            state = jax.eval_shape(self._first_state, model.params, model.state)
        clients = {"tag": np.zeros(2, np.uint32), "own": algorithm.own}
        data = model._data(batched=algorithm.settings["batch_size"] is None)
        self._watch = finiteness.Watch(data)
        with mechanisms.listening(traced.append):
            computation = fl.federated_computation(
                self._round,
                fl.FederatedType(tff_xla.type_of(state), fl.SERVER),
                fl.FederatedType(tff_xla.type_of(model.frozen), fl.SERVER),
                fl.FederatedType(data.spec, fl.CLIENTS),
                fl.FederatedType(tff_xla.type_of(clients), fl.CLIENTS),
            )
        self.round = self._owner.attach(computation)
        # What was traced before, into a computation of its own, is only heard to start.
        self._private = traced or started
        sizes = {mechanism.cohort_size for mechanism in self._private}
        self._tallies = [sampling.Tally(size) for size in sizes if size is not None]
        multiplier = self._aggregator.noise_multiplier
        if multiplier is None:
            multiplier = mechanisms.noise_multiplier(self._private)
        elif not self._private:
            self._private = [mechanisms.Mechanism(multiplier)]
        self.settings = algorithm.settings | {"noise_multiplier": multiplier}
        if self._private and jax.tree.leaves((model.state, algorithm.shared)):
            mechanisms.leak(
                "A private aggregator adds noise to the updates alone, so the model's "
                "state or the control variates would leak. Use an algorithm and a "
                "model without them, such as FedAvg with group norm for batch norm.",
                declared=self._aggregator.noise_multiplier is not None,
            )

    def initialize(self, seed: int = 0) -> State:
        """Returns the state before the first round. All keys come from `seed`."""
        self._watch.restart()
        state = self._first_state(self._model.params, self._model.state)
        own = self._algorithm.own
        return state._replace(
            seed=jnp.uint32(_checks.seed(seed)),
            clients=None if own is None else store.ClientStore(own),
        )

    def next(self, state: State, cohort: Any) -> tuple[State, model.Metrics]:
        """Runs a round on `population[ids]`; returns the new state and the metrics."""
        cohort, ids = client_ids.identify(cohort)
        new, metrics, own = self.round(*self.arguments(state, cohort))
        if state.clients is not None:
            new = new._replace(clients=state.clients.updated(ids, own))
        self._watch.add(new, metrics, cohort)
        return new, metrics

    def arguments(self, state: State, cohort: Any) -> tuple[Any, ...]:
        """Returns the arguments of `round`; the first is the state at the server."""
        cohort, ids = client_ids.identify(cohort)
        store = state.clients
        if store is not None and isinstance(cohort, list):
            raise TypeError(
                "Clients that keep state need ids. Pass `population[ids]`, or a dict."
            )
        if (self._private or store is not None) and len(set(ids)) < len(ids):
            mechanisms.leak(
                "A client is in the cohort twice, which privacy and client state do "
                "not allow. Sample without replacement.",
                declared=store is not None
                or self._aggregator.noise_multiplier is not None,
            )
        heard = [
            mechanisms.announce(mechanism._replace(clients=len(ids)))
            for mechanism in self._private
        ]
        if not any(heard):  # Otherwise `train` knows the size that it aims at.
            for tally in self._tallies:
                tally.add(ids)
        clients = {"tag": client_ids.tags(ids), "own": store and store.stacked(ids)}
        frozen = self._model._resident_frozen()
        return state._replace(clients=None), frozen, cohort, clients

    def _first_state(self, params: Any, model_state: Any) -> State:
        return State(
            round=jnp.int32(0),
            seed=jnp.uint32(0),
            params=params,
            model_state=model_state,
            optimizer=self._optimizer.init(params),
            aggregator=self._start_aggregator(widened(params)),
            shared=self._algorithm.shared,
            clients=None,
        )

    def _round(self, state: Any, frozen: Any, data: Any, clients: Any) -> Any:
        keys, aggregation_keys = round_keys(
            state.seed, state.round, clients.tag
        ).split()
        task = fl.federated_broadcast(apply(_task, state, frozen))
        work = self._owner.lend(self._algorithm.work)
        report = apply(work, task, data, keys.clients, clients.own)
        aggregator, gradient, measured = self._aggregator.aggregate(
            state.aggregator, report.update, report.weight, aggregation_keys
        )
        sums = fl.federated_sum(apply(_summands, task, report))

        def metrics(sums: Any, *values: Any) -> model.Metrics:
            own = dict(zip(measured, values, strict=True))
            return aggregators.joined(sums[0].means(), own)

        server_step = self._owner.lend(self._server_step)
        state = apply(server_step, state, aggregator, gradient, sums)
        return state, apply(metrics, sums, *measured.values()), report.own

    def _server_step(
        self, state: State, aggregator: Any, gradient: Any, sums: Any
    ) -> State:
        _, shared, changes, weight = sums

        def averaged(old: jax.Array, change: jax.Array) -> jax.Array:
            change = change / jnp.maximum(weight, 1)
            if old.dtype == bool:
                return old + change > 0.5
            if jnp.issubdtype(old.dtype, jnp.integer):
                change = jnp.round(change).astype(old.dtype)
            return (old + change).astype(old.dtype)

        gradient = jax.tree.map(lambda g, w: g.astype(w.dtype), gradient, state.params)
        step, optimizer = self._optimizer.update(
            gradient, state.optimizer, state.params
        )
        return state._replace(
            round=state.round + 1,
            params=optax.apply_updates(state.params, step),
            model_state=jax.tree.map(averaged, state.model_state, changes),
            optimizer=optimizer,
            aggregator=aggregator,
            shared=jax.tree.map(jnp.add, state.shared, shared),
        )


def _task(state: State, frozen: Any) -> Task:
    weights = model.Weights(state.params, state.model_state, frozen)
    return Task(state.round, weights, state.shared)


def _summands(task: Task, report: Report) -> Any:
    """Returns what the server needs the plain sum of."""
    new, old = widened((report.model_state, task.weights.state))
    # A constant in the state, such as a mask, may hold infinities.
    change = jax.tree.map(lambda a, b: jnp.where(a == b, 0, a - b), new, old)
    change, weight, _ = aggregators.drop_non_finite(change, report.weight)
    change = jax.tree.map(lambda x: x * weight.astype(x.dtype), change)
    return report.totals, report.shared, change, weight


def widened(tree: Any) -> Any:
    """Returns the arrays as floats of at least 32 bits, which sums need."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), tree)


def difference(a: Any, b: Any) -> Any:
    """Returns `a - b` for pytrees, widened."""
    return jax.tree.map(jnp.subtract, widened(a), widened(b))
