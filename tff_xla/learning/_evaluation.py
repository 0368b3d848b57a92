"""`Evaluation`."""

from typing import Any

import federated_language as fl
import jax
import numpy as np

import tff_xla
from tff_xla.learning import (
    _finiteness,
    _ids,
    _lifetimes,
    _local,
    _metrics,
    _model,
    _process,
)
from tff_xla.learning._federated import apply, round_keys


class Evaluation:
    """Measures a state's model on clients, with `training=False`.

    `batch_size` is as for `fed_avg`.

    Attributes:
        round: The federated computation of the overall metrics, for `explain` and
            `to_jax`. It takes `arguments(...)`.
    """

    def __init__(self, model: _model.Model, *, batch_size: int | None = 64) -> None:
        self._model, self._passes = model, _local.Epochs(batch_size)
        self._layouts = model._metric_layouts(training=False)
        self._data = model._data(batched=batch_size is None)
        owner = _lifetimes.Owner()
        evaluate = owner.lend(self._evaluate)
        weights = _model.Weights(model.params, model.state, model.frozen)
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
            return apply(_local.Totals.means, sums)

        @fl.federated_computation(*types)
        def per_client(weights: Any, clock: Any, data: Any, tags: Any) -> Any:
            means = apply(_local.Totals.means, totals(weights, clock, data, tags))
            return tff_xla.federated_stack(means)

        self.round, self._per_client = owner.attach(overall), owner.attach(per_client)

    def __call__(self, state: _process.State, cohort: Any) -> _model.Metrics:
        """Returns the means over all the examples of a cohort or a population."""
        cohort, _ = _ids.identify(cohort)
        metrics = self.round(*self.arguments(state, cohort))
        _finiteness.check_evaluation(metrics, state, self._data, cohort)
        return metrics

    def per_client(self, state: _process.State, cohort: Any) -> Any:
        """Returns a `pandas.DataFrame` with each client's metrics, indexed by id."""
        import pandas as pd

        cohort, ids = _ids.identify(cohort)
        metrics = jax.device_get(self._per_client(*self.arguments(state, cohort)))
        _finiteness.check_evaluation(metrics, state, self._data, cohort)
        columns = {name: list(x) if x.ndim > 1 else x for name, x in metrics.items()}
        index = pd.Index(list(ids), name="client", tupleize_cols=False)
        return pd.DataFrame(columns, index)

    def arguments(self, state: _process.State, cohort: Any) -> tuple[Any, ...]:
        """Returns the arguments of `round`."""
        cohort, ids = _ids.identify(cohort)
        frozen = self._model._resident_frozen()
        weights = _model.Weights(state.params, state.model_state, frozen)
        return weights, (state.seed, state.round), cohort, _ids.tags(ids)

    def _evaluate(self, weights: Any, data: Any, key: jax.Array) -> _local.Totals:
        def step(totals: _local.Totals, batch: Any, key: jax.Array) -> _local.Totals:
            _, (metrics, _) = self._model._forward(weights, batch, key, False)
            metrics = _metrics.means(metrics, self._layouts)
            return totals.add(metrics, _local.size_of(batch))

        start = _local.Totals.zero(self._layouts)
        # Training splits the same key, so the two draw different bits.
        return self._passes.reduce(data, jax.random.fold_in(key, 2), start, step)[0]
