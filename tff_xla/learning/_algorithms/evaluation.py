"""`Evaluation`, which measures a model on clients without training it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import federated_language as fl
import jax
import numpy as np
from federated_language import Value

import tff_xla
from tff_xla.learning._algorithms import lifetimes
from tff_xla.learning._algorithms.client_update import Batching, Totals, size_of
from tff_xla.learning._algorithms.process import State
from tff_xla.learning._data.client_ids import CohortLike, identify, tags
from tff_xla.learning._federated import Dataset, Metrics, PyTree, apply, round_keys
from tff_xla.learning._models import finiteness, metric_axes
from tff_xla.learning._models.model import Model, Weights

if TYPE_CHECKING:
    import pandas as pd


class Evaluation:
    """Measures the weights of a state on clients. The loss gets `training=False`.

    Args:
        model: The model that is being trained.
        batch_size: How many examples a client works on at once. `None` says that the
            clients hold batches, and not single examples.

    Attributes:
        round: The federated computation of the overall metrics, for `explain` and
            `to_jax`. It takes `arguments(...)`.

    >>> model = learning.Model(lambda w, x: (w - x) ** 2, 0.0, [0.0])
    >>> state = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1).initialize()
    >>> evaluation = learning.Evaluation(model, batch_size=1)
    >>> float(evaluation(state, {"ann": [1.0], "bob": [3.0]})["loss"])
    5.0
    """

    def __init__(self, model: Model, *, batch_size: int | None = 64) -> None:
        self._model, self._batching = model, Batching(batch_size)
        self._layouts = model._metric_layouts(training=False)
        self._data = model._data_type(batched=batch_size is None)
        owner = lifetimes.Owner()
        evaluate = owner.weakly(self._evaluate)
        weights = Weights(model.params, model.state, model.frozen)
        types = (
            fl.FederatedType(tff_xla.type_of(weights), fl.SERVER),
            fl.FederatedType(tff_xla.type_of((np.uint32(0), np.int32(0))), fl.SERVER),
            fl.FederatedType(self._data.type_spec, fl.CLIENTS),
            fl.FederatedType(fl.TensorType(np.uint32, [2]), fl.CLIENTS),
        )

        def build(combine: Callable[[Value], Value]) -> fl.Computation:
            # `clock` is the seed and the round.
            def run(weights: Value, clock: Value, data: Value, tags: Value) -> Value:
                keys = round_keys(clock[0], clock[1], tags).clients
                totals = apply(evaluate, fl.federated_broadcast(weights), data, keys)
                return combine(totals)

            return owner.attach(fl.federated_computation(run, *types))

        self.round = build(lambda totals: apply(Totals.means, fl.federated_sum(totals)))
        self._each = build(lambda x: tff_xla.federated_stack(apply(Totals.means, x)))

    def __call__(self, state: State, cohort: CohortLike) -> Metrics:
        """Measures all the clients together.

        Args:
            state: A state of a process that trains the model.
            cohort: The clients, as for `Process.next`.

        Returns:
            The means of the loss and of its metrics over all the examples, and the
            number of `examples`.
        """
        cohort, _ = identify(cohort)
        metrics = self.round(*self.arguments(state, cohort))
        finiteness.check_evaluation(metrics, state.params, self._data, cohort)
        return metrics

    def per_client(self, state: State, cohort: CohortLike) -> "pd.DataFrame":
        """Measures each client on its own.

        Args:
            state: A state of a process that trains the model.
            cohort: The clients, as for `Process.next`.

        Returns:
            A data frame with a row for each client's id, and a column for each metric.
        """
        import pandas as pd

        cohort, ids = identify(cohort)
        metrics = jax.device_get(self._each(*self.arguments(state, cohort)))
        finiteness.check_evaluation(metrics, state.params, self._data, cohort)
        columns = {name: list(x) if x.ndim > 1 else x for name, x in metrics.items()}
        index = pd.Index(list(ids), name="client", tupleize_cols=False)
        return pd.DataFrame(columns, index)

    def arguments(self, state: State, cohort: CohortLike) -> tuple[PyTree, ...]:
        """Prepares a call of `round`.

        Args:
            state: A state of a process that trains the model.
            cohort: The clients, as for `Process.next`.

        Returns:
            The arguments of `round`: the weights, the seed with the round's number, the
            clients' data, and the hashes of their ids.
        """
        cohort, ids = identify(cohort)
        frozen = self._model._frozen_on_devices()
        weights = Weights(state.params, state.model_state, frozen)
        return weights, (state.seed, state.round), cohort, tags(ids)

    def _evaluate(self, weights: Weights, data: Dataset, key: jax.Array) -> Totals:
        def step(totals: Totals, batch: PyTree, key: jax.Array) -> Totals:
            _, (metrics, _) = self._model._forward(weights, batch, key, False)
            return totals.add(metric_axes.means(metrics, self._layouts), size_of(batch))

        start = Totals.zero(self._layouts)
        # Training splits the same key, so the two draw different bits.
        return self._batching.reduce(data, jax.random.fold_in(key, 2), start, step)[0]
