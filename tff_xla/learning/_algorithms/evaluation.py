"""`Evaluation`, which measures a model on clients without training it."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from federated_language import Value

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._algorithms import lifetimes, local_weights
from tff_xla.learning._algorithms.batching import Batching, Totals
from tff_xla.learning._algorithms.client import Client, Message, Trainer
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._data.client_ids import CohortLike, identify, tags
from tff_xla.learning._federated import Dataset, Metrics, PyTree, apply, round_keys
from tff_xla.learning._models import finiteness
from tff_xla.learning._models.model import Model, Weights

if TYPE_CHECKING:
    import pandas as pd


class Evaluation:
    """Measures weights on clients. The loss gets `training=False`.

    If the state has `local` weights, each client is measured with its own.

    Args:
        model: The model that is being trained.
        batch_size: How many examples a client works on at once. `None` says that the
            clients hold batches, and not single examples.
        personalize: Takes a `Client`, and returns the weights to measure it with, or
            a `Report`. So `lambda client: client.train(optax.sgd(0.1))` fine-tunes
            first, on the data that a call gives as `train`.

    Attributes:
        round: The federated computation of the overall metrics of shared weights,
            for `explain` and `to_jax`. It takes `arguments(...)`.

    Examples:
        >>> model = learning.Model(lambda w, x: (w - x) ** 2, 0.0, [0.0])
        >>> state = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1).initialize()
        >>> evaluation = learning.Evaluation(model, batch_size=1)
        >>> float(evaluation(state, {"ann": [1.0], "bob": [3.0]})["loss"])
        5.0
    """

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = 64,
        personalize: Callable[[Client], PyTree] | None = None,
    ) -> None:
        self._model, self._data = model, model._data_type(batched=batch_size is None)
        self._trainer = Trainer(model, Batching(batch_size, shuffle=True), trains=False)
        self._personalize = personalize and tff_xla.capture(personalize)
        self._owner = lifetimes.Owner()
        weights = Weights(model.params, model.state, model.frozen)
        self._types = (
            fl.FederatedType(tff_xla.type_of(weights), fl.SERVER),
            fl.FederatedType(tff_xla.type_of((np.uint32(0), np.int32(0))), fl.SERVER),
            fl.FederatedType(self._data.type_spec, fl.CLIENTS),
            fl.FederatedType(fl.TensorType(np.uint32, [2]), fl.CLIENTS),
        )
        evaluate = self._owner.weakly(self._trainer.evaluate)

        def build(combine: Callable[[Value], Value]) -> fl.Computation:
            # `clock` is the seed and the round.
            def run(weights: Value, clock: Value, data: Value, tags: Value) -> Value:
                keys = round_keys(clock[0], clock[1], tags).clients
                totals = apply(evaluate, fl.federated_broadcast(weights), data, keys)
                return combine(totals)

            return self._owner.attach(fl.federated_computation(run, *self._types))

        self.round, self._each = build(_overall), build(_for_each)
        self._personal: dict[object, fl.Computation] = {}

    def __call__(
        self,
        state: State | Model | PyTree,
        cohort: CohortLike,
        *,
        train: CohortLike | None = None,
    ) -> Metrics:
        """Measures all the clients together.

        Args:
            state: A state of a process that trains the model, or plain weights like
                `model.params`, or the `Model` that `load_weights` returns.
            cohort: The clients, as for `Process.next`.
            train: For `personalize`, the clients' training data, by the same ids.

        Returns:
            The means of the loss and of its metrics over all the examples, and the
            number of `examples`.
        """
        return self._measure(_overall, state, identify(cohort)[0], train)

    def per_client(
        self,
        state: State | Model | PyTree,
        cohort: CohortLike,
        *,
        train: CohortLike | None = None,
    ) -> "pd.DataFrame":
        """Measures each client on its own.

        Args:
            state: As for a call.
            cohort: As for a call.
            train: As for a call.

        Returns:
            A data frame with a row for each client's id, and a column for each metric.
        """
        import pandas as pd

        cohort, ids = identify(cohort)
        metrics = jax.device_get(self._measure(_for_each, state, cohort, train))
        columns = {name: list(x) if x.ndim > 1 else x for name, x in metrics.items()}
        index = pd.Index(list(ids), name="client", tupleize_cols=False)
        return pd.DataFrame(columns, index)

    def arguments(
        self, state: State | Model | PyTree, cohort: CohortLike
    ) -> tuple[PyTree, ...]:
        """Prepares a call of `round`.

        Args:
            state: As for a call.
            cohort: As for a call.

        Returns:
            The arguments of `round`: the weights, the seed with the round's number, the
            clients' data, and the hashes of their ids.
        """
        (cohort, ids), state = identify(cohort), self._as_state(state)
        self._model._check_schema(cohort)
        frozen = self._model._frozen_on_devices()
        weights = Weights(state.params, state.model_state, frozen)
        return weights, (state.seed, state.round), cohort, tags(ids)

    def _as_state(self, given: PyTree) -> State:
        if hasattr(given, "params") and hasattr(given, "model_state"):
            return given
        model = given if isinstance(given, Model) else self._model
        params = model.params if given is model else given
        dtypes = (x.dtype for x in jax.tree.leaves(model.state))
        if params is not model.params and any(
            jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes
        ):
            warnings.warn(
                "Plain weights are measured with the model's initial state, such as "
                "batch norm's first statistics. Pass the whole `State`.",
                stacklevel=4,
            )
        params = _checks.conformed("the weights", params, self._model.params)
        return State(jnp.int32(0), jnp.uint32(0), params, model.state, *[None] * 4)

    def _measure(
        self,
        combine: Callable[[Value], Value],
        given: PyTree,
        cohort: CohortLike,
        train: CohortLike | None,
    ) -> Metrics:
        state = self._as_state(given)
        arguments, store = (
            self.arguments(state, cohort),
            getattr(state, "clients", None),
        )
        kept = store and store.initial
        if train is not None and not self._personalize:
            raise ValueError(
                "`train` is for `personalize`, but this evaluation has none."
            )
        if self._personalize or jax.tree.leaves(local_weights.unstored(kept)[0]):
            if store is not None and isinstance(cohort, list):
                raise TypeError("Clients with weights or state of their own need ids.")
            ids = identify(cohort)[1]
            if store is not None:
                _warn_of_other_types(ids, store.ids)
            own = {"tag": tags(ids), "kept": store and store.stacked(ids)}
            types = (
                tff_xla.type_of(state.shared),
                tff_xla.type_of({"tag": tags([0])[0], "kept": kept}),
            )
            key = combine, types, train is None
            if key not in self._personal:
                self._personal[key] = self._personal_round(
                    combine, *types, train is not None
                )
            others = cohort if train is None else _same_clients(train, ids)
            metrics = self._personal[key](*arguments[:3], own, state.shared, others)
        else:
            metrics = (self.round if combine is _overall else self._each)(*arguments)
        finiteness.check_evaluation(metrics, state.params, self._data, cohort)
        return metrics

    def _personal_round(
        self,
        combine: Callable[[Value], Value],
        shared: fl.Type,
        own: fl.Type,
        trains: bool,
    ) -> fl.Computation:
        step = functools.partial(_personally, self._trainer, self._personalize, trains)
        evaluate = self._owner.weakly(functools.update_wrapper(step, _personally))

        def run(
            weights: Value,
            clock: Value,
            data: Value,
            own: Value,
            shared: Value,
            train: Value,
        ) -> Value:
            keys = round_keys(clock[0], clock[1], own.tag).clients
            message = fl.federated_broadcast(apply(_message, clock[1], weights, shared))
            return combine(apply(evaluate, message, own, data, train, keys))

        placed = fl.FederatedType(own, fl.CLIENTS), fl.FederatedType(shared, fl.SERVER)
        types = *self._types[:3], *placed, self._types[2]
        return self._owner.attach(fl.federated_computation(run, *types))


def _overall(totals: Value) -> Value:
    return apply(Totals.means, fl.federated_sum(totals))


def _for_each(totals: Value) -> Value:
    return tff_xla.federated_stack(apply(Totals.means, totals))


def _message(round: jax.Array, weights: Weights, shared: PyTree) -> Message:
    return Message(round, weights, shared, {})


def _personally(
    trainer: Trainer,
    personalize: Callable[[Client], PyTree] | None,
    trains: bool,
    message: Message,
    own: PyTree,
    data: Dataset,
    train: Dataset,
    key: jax.Array,
) -> Totals:
    local, state = local_weights.unstored(own["kept"])
    weights = local_weights.with_local(message.weights, local)
    if personalize:
        message = message._replace(weights=weights)
        client = Client._of(trainer, message, train if trains else None, key, state)
        if (chosen := personalize(client)) is None:
            raise ValueError("`personalize` returned `None` in place of weights.")
        weights = client._start(chosen)
    return trainer.evaluate(weights, data, key)


def _warn_of_other_types(ids: PyTree, trained: PyTree) -> None:
    new = set(ids) - set(trained)
    texts = {str(client): client for client in trained} if new else {}
    if twins := [client for client in new if str(client) in texts]:
        warnings.warn(
            f"The client {twins[0]!r} is measured as a new one, but "
            f"{texts[str(twins[0])]!r} was trained. Give the ids one type.",
            stacklevel=4,
        )


def _same_clients(train: CohortLike, ids: PyTree) -> CohortLike:
    train, known = identify(train)
    if list(known) == list(ids):
        return train
    if not isinstance(train, tff_xla.Population):
        raise ValueError("`train` must be a population, or have the cohort's own ids.")
    return train[list(ids)]
