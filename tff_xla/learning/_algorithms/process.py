"""The round that the algorithms share, and the `Process` that runs it.

`Process._round` is the federated computation. The server broadcasts its weights, each
client runs the algorithm's `client_update`, the aggregator combines their updates, and
the server's optimizer takes a step along the result.
"""

from typing import NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
from federated_language import Value

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators, mechanisms
from tff_xla.learning._algorithms import client_update, lifetimes, optimizers, sampling
from tff_xla.learning._algorithms.client_update import BroadcastMessage, ClientOutput
from tff_xla.learning._data import ClientStore, client_ids
from tff_xla.learning._data.client_ids import CohortLike
from tff_xla.learning._federated import Metrics, PyTree, apply, round_keys
from tff_xla.learning._models import finiteness
from tff_xla.learning._models.model import Model, Weights


class State(NamedTuple):
    """All that changes from round to round. `Process.initialize` gives the first.

    Attributes:
        round: How many rounds have run.
        seed: All PRNG keys come from this and from `round`.
        params: The weights that are trained.
        model_state: What the loss updates itself, such as batch norm's statistics.
        optimizer: The state of the server's optimizer.
        aggregator: The state of the aggregator.
        shared: The algorithm's state at the server, or `None`.
        clients: A `ClientStore` of the algorithm's state at the clients, or `None`.

    >>> model = learning.Model(lambda w, x: w * x, 5.0, [0.0])
    >>> state = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1).initialize()
    >>> int(state.round), float(state.params)
    (0, 5.0)
    """

    # Checkpoints hold the names of these fields.
    round: jax.Array
    seed: jax.Array
    params: PyTree
    model_state: PyTree
    optimizer: PyTree
    aggregator: PyTree
    shared: PyTree
    clients: ClientStore | None


class Process:
    """A training algorithm. Get one from `fed_avg` or its like, which pass these.

    Args:
        model: What to train.
        algorithm: What each client does.
        optimizer: The server's optimizer.
        aggregator: Combines the clients' updates.

    Attributes:
        round: The federated computation of a round, for `explain` and `to_jax`. From
            `arguments(...)` it returns the state, the metrics, and the clients' states.
        settings: The algorithm's name and its plain arguments.

    >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
    >>> process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1)
    >>> state, metrics = process.next(process.initialize(), [[1.0], [3.0]])
    >>> int(state.round), float(metrics["loss"]), int(metrics["examples"])
    (1, 2.5, 2)
    """

    def __init__(
        self,
        model: Model,
        algorithm: client_update.Algorithm,
        optimizer: optimizers.Optimizer,
        aggregator: aggregators.AggregatorLike,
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
        clients = {"tag": np.zeros(2, np.uint32), "own": algorithm.client_state}
        data = model._data_type(batched=algorithm.settings["batch_size"] is None)
        self._monitor = finiteness.LossMonitor(data)
        with mechanisms.listening(traced.append):
            computation = fl.federated_computation(
                self._round,
                fl.FederatedType(tff_xla.type_of(state), fl.SERVER),
                fl.FederatedType(tff_xla.type_of(model.frozen), fl.SERVER),
                fl.FederatedType(data.type_spec, fl.CLIENTS),
                fl.FederatedType(tff_xla.type_of(clients), fl.CLIENTS),
            )
        self.round = self._owner.attach(computation)
        # An aggregator that was traced earlier, into a computation of its own, is not
        # traced again here. Then only its `initialize` shows that it is private.
        self._private = traced or started
        sizes = {mechanism.cohort_size for mechanism in self._private}
        self._sizes = [sampling.SizeMonitor(n) for n in sizes if n is not None]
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
        """Starts a training.

        Args:
            seed: All PRNG keys come from it: for shuffling, dropout and noise.

        Returns:
            The state before the first round.
        """
        self._monitor.restart()
        state = self._first_state(self._model.params, self._model.state)
        initial = self._algorithm.client_state
        return state._replace(
            seed=jnp.uint32(_checks.seed(seed)),
            clients=None if initial is None else ClientStore(initial),
        )

    def next(self, state: State, cohort: CohortLike) -> tuple[State, Metrics]:
        """Runs one round.

        Args:
            state: The state before the round. It stays valid.
            cohort: The clients: `population[ids]`, a whole population, a dict from ids
                to their data, or a list of their data.

        Returns:
            The new state, and a dict of metrics: `loss`, `examples`, the means of the
            loss's own metrics, and those of the aggregator.
        """
        cohort, ids = client_ids.identify(cohort)
        new, metrics, client_states = self.round(*self.arguments(state, cohort))
        if state.clients is not None:
            new = new._replace(clients=state.clients.updated(ids, client_states))
        self._monitor.add(new, metrics, cohort)
        return new, metrics

    def arguments(self, state: State, cohort: CohortLike) -> tuple[PyTree, ...]:
        """Prepares a call of `round`.

        Args:
            state: As for `next`.
            cohort: As for `next`.

        Returns:
            The arguments of `round`: the state at the server, the frozen weights, the
            clients' data, and for each client the hash of its id and its state.
        """
        cohort, ids = client_ids.identify(cohort)
        store = state.clients
        if store is not None and isinstance(cohort, list):
            raise TypeError(
                "Clients that keep state need ids. Pass `population[ids]`, or a dict."
            )
        if (self._private or store is not None) and len(set(ids)) < len(ids):
            declared = self._aggregator.noise_multiplier is not None
            mechanisms.leak(
                "A client is in the cohort twice, which privacy and client state do "
                "not allow. Sample without replacement.",
                declared=declared or store is not None,
            )
        sized = [mechanism._replace(clients=len(ids)) for mechanism in self._private]
        listened = [mechanisms.announce(mechanism) for mechanism in sized]
        if not any(listened):  # Otherwise `train` listens, and checks the sizes itself.
            for monitor in self._sizes:
                monitor.add(ids)
        clients = {"tag": client_ids.tags(ids), "own": store and store.stacked(ids)}
        frozen = self._model._frozen_on_devices()
        return state._replace(clients=None), frozen, cohort, clients

    def _first_state(self, params: PyTree, model_state: PyTree) -> State:
        return State(
            round=jnp.int32(0),
            seed=jnp.uint32(0),
            params=params,
            model_state=model_state,
            optimizer=self._optimizer.init(params),
            aggregator=self._start_aggregator(client_update.promoted(params)),
            shared=self._algorithm.shared,
            clients=None,
        )

    def _round(self, state: Value, frozen: Value, data: Value, clients: Value) -> Value:
        keys, other_keys = round_keys(state.seed, state.round, clients.tag).split()
        message = fl.federated_broadcast(apply(_message, state, frozen))
        update = self._owner.weakly(self._algorithm.client_update)
        output = apply(update, message, data, keys.clients, clients.own)
        aggregator, gradient, measured = self._aggregator.aggregate(
            state.aggregator, output.update, output.weight, other_keys
        )
        sums = fl.federated_sum(apply(_summands, message, output))

        def metrics(sums: PyTree, *values: jax.Array) -> Metrics:
            of_aggregator = dict(zip(measured, values, strict=True))
            return aggregators.joined(sums[0].means(), of_aggregator)

        server_step = self._owner.weakly(self._server_step)
        state = apply(server_step, state, aggregator, gradient, sums)
        return state, apply(metrics, sums, *measured.values()), output.client_state

    def _server_step(
        self, state: State, aggregator: PyTree, gradient: PyTree, sums: PyTree
    ) -> State:
        """Returns the next state. `sums` is the sum of the clients' `_summands`."""
        _, shared, changes, weight = sums

        def averaged(old: jax.Array, change: jax.Array) -> jax.Array:
            change = change / jnp.maximum(weight, 1)
            if old.dtype == bool:
                return old + change > 0.5
            if jnp.issubdtype(old.dtype, jnp.integer):
                change = jnp.round(change).astype(old.dtype)
            return (old + change).astype(old.dtype)

        grads = jax.tree.map(lambda g, w: g.astype(w.dtype), gradient, state.params)
        step, optimizer = self._optimizer.update(grads, state.optimizer, state.params)
        return state._replace(
            round=state.round + 1,
            params=optax.apply_updates(state.params, step),
            model_state=jax.tree.map(averaged, state.model_state, changes),
            optimizer=optimizer,
            aggregator=aggregator,
            shared=jax.tree.map(jnp.add, state.shared, shared),
        )


def _message(state: State, frozen: PyTree) -> BroadcastMessage:
    weights = Weights(state.params, state.model_state, frozen)
    return BroadcastMessage(state.round, weights, state.shared)


def _summands(message: BroadcastMessage, output: ClientOutput) -> PyTree:
    """Returns what bypasses the aggregator, of which the server needs the plain sum."""
    new, old = client_update.promoted((output.model_state, message.weights.state))
    # A constant in the state, such as a mask, may hold infinities.
    change = jax.tree.map(lambda a, b: jnp.where(a == b, 0, a - b), new, old)
    change, weight, _ = aggregators.drop_non_finite(change, output.weight)
    change = jax.tree.map(lambda x: x * weight.astype(x.dtype), change)
    return output.totals, output.shared, change, weight
