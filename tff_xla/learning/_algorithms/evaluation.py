"""`Evaluation`."""

from typing import Any

import federated_language as fl
import jax
import numpy as np

import tff_xla
from tff_xla.learning._algorithms import client_update, lifetimes, process
from tff_xla.learning._data import client_ids
from tff_xla.learning._federated import apply, round_keys
from tff_xla.learning._models import finiteness, metric_axes
from tff_xla.learning._models.model import Metrics, Model, Weights


class Evaluation:
    """Measures a state's model on clients, with `training=False`.

    `batch_size` is as for `fed_avg`.

    Attributes:
        round: The federated computation of the overall metrics, for `explain` and
            `to_jax`. It takes `arguments(...)`.
    """

    def __init__(self, model: Model, *, batch_size: int | None = 64) -> None:
        self._model, self._passes = model, client_update.Epochs(batch_size)
        self._layouts = model._metric_layouts(training=False)
        self._data = model._data(batched=batch_size is None)
        owner = lifetimes.Owner()
        evaluate = owner.lend(self._evaluate)
        weights = Weights(model.params, model.state, model.frozen)
        types = (
            fl.FederatedType(tff_xla.type_of(weights), fl.SERVER),
            fl.FederatedType(tff_xla.type_of((np.uint32(0), np.int32(0))), fl.SERVER),
            fl.FederatedType(self._data.spec, fl.CLIENTS),
            fl.FederatedType(fl.TensorType(np.uint32, [2]), fl.CLIENTS),
        )

        def totals(weights: Any, clock: Any, data: Any, tags: Any) -> Any:
            keys = round_keys(clock[0], clock[1], tags).clients
            return apply(evaluate, fl.federated_broadcast(weights), data, keys)

        @fl.federated_computation(*types)
        def overall(weights: Any, clock: Any, data: Any, tags: Any) -> Any:
            sums = fl.federated_sum(totals(weights, clock, data, tags))
            return apply(client_update.Totals.means, sums)

        @fl.federated_computation(*types)
        def per_client(weights: Any, clock: Any, data: Any, tags: Any) -> Any:
            means = apply(
                client_update.Totals.means, totals(weights, clock, data, tags)
            )
            return tff_xla.federated_stack(means)

        self.round, self._per_client = owner.attach(overall), owner.attach(per_client)

    def __call__(self, state: process.State, cohort: Any) -> Metrics:
        """Returns the means over all the examples of a cohort or a population."""
        cohort, _ = client_ids.identify(cohort)
        metrics = self.round(*self.arguments(state, cohort))
        finiteness.check_evaluation(metrics, state, self._data, cohort)
        return metrics

    def per_client(self, state: process.State, cohort: Any) -> Any:
        """Returns a `pandas.DataFrame` with each client's metrics, indexed by id."""
        import pandas as pd

        cohort, ids = client_ids.identify(cohort)
        metrics = jax.device_get(self._per_client(*self.arguments(state, cohort)))
        finiteness.check_evaluation(metrics, state, self._data, cohort)
        columns = {name: list(x) if x.ndim > 1 else x for name, x in metrics.items()}
        index = pd.Index(list(ids), name="client", tupleize_cols=False)
        return pd.DataFrame(columns, index)

    def arguments(self, state: process.State, cohort: Any) -> tuple[Any, ...]:
        """Returns the arguments of `round`."""
        cohort, ids = client_ids.identify(cohort)
        frozen = self._model._resident_frozen()
        weights = Weights(state.params, state.model_state, frozen)
        return weights, (state.seed, state.round), cohort, client_ids.tags(ids)

    def _evaluate(
        self, weights: Any, data: Any, key: jax.Array
    ) -> client_update.Totals:
        def step(
            totals: client_update.Totals, batch: Any, key: jax.Array
        ) -> client_update.Totals:
            _, (metrics, _) = self._model._forward(weights, batch, key, False)
            metrics = metric_axes.means(metrics, self._layouts)
            return totals.add(metrics, client_update.size_of(batch))

        start = client_update.Totals.zero(self._layouts)
        # Training splits the same key, so the two draw different bits.
        return self._passes.reduce(data, jax.random.fold_in(key, 2), start, step)[0]
