"""What an `Evaluation` gives: metrics overall, for each client or for each example."""

import abc
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning._algorithms.trainer import Trainer
from tff_xla.learning._data.client_ids import CohortLike
from tff_xla.learning._federated import Dataset, Metrics, PyTree, apply
from tff_xla.learning._metrics import Totals, dependence
from tff_xla.learning._metrics.totals import over_clients
from tff_xla.learning._models.model import Weights

# A result at the clients is padded to the longest of them, and to about the first of
# these numbers at least. The second is how many elements a part of a cohort may fill.
_LEAST_LENGTH, _ROOM = 2**10, 2**18


class Result(abc.ABC):
    """The parts of an evaluation that depend on what is asked of it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def at_client(self, weights: Weights, data: Dataset, key: jax.Array) -> PyTree:
        """Measures one client."""
        return self.trainer.evaluate(weights, data, key)

    @abc.abstractmethod
    def gathered(self, found: fl.Value) -> fl.Value:
        """Returns the computation's result, given that of each client."""

    @abc.abstractmethod
    def on_host(self, found: PyTree, ids: Sequence[Hashable]) -> Any:
        """Returns what the user gets."""

    def metrics(self, totals: Totals) -> Metrics:
        """Returns the metrics. One that would depend on the batches is NaN."""
        measures = self.trainer.measures(training=False)
        values, metrics = measures.values(totals), {}
        for name, formula in measures.formulas.items():
            x = jnp.where(formula.is_exact(totals.parts(name)), values[name], jnp.nan)
            metrics[name] = x if formula.whole else x.astype(float)
        return metrics | {"examples": totals.examples.astype(np.int64)}


class Overall(Result):
    def gathered(self, found: fl.Value) -> fl.Value:
        return apply(self.metrics, over_clients(found))

    def on_host(self, found: PyTree, ids: Sequence[Hashable]) -> Any:
        return found


class ByClient(Result):
    def gathered(self, found: fl.Value) -> fl.Value:
        return tff_xla.federated_stack(apply(self.metrics, found))

    def on_host(self, found: PyTree, ids: Sequence[Hashable]) -> Any:
        return _frame(jax.device_get(found), _index(ids))


class ByExample(Result):
    """The host gets the results of the `pieces` one after another."""

    def at_client(self, weights: Weights, data: Dataset, key: jax.Array) -> PyTree:
        measures, model = self.trainer.measures(training=False), self.trainer.model
        if "client" in measures.formulas:
            raise ValueError("`per_example` has a column `client`; rename that metric.")

        def measure(batch: PyTree) -> Metrics:
            # `map` does not number the batches, so each one's data choose its key.
            total = sum(
                jnp.nansum(x.real, dtype=np.float32) for x in jax.tree.leaves(batch)
            )
            own = jax.random.fold_in(key, jnp.asarray(total).view(np.uint32))
            forward = functools.partial(
                model._forward, weights, key=own, training=False
            )
            return measures.for_each_example(forward, batch)

        size = self.trainer.batching.batch_size
        return (data if size is None else data.batch(size)).map(measure)

    def gathered(self, found: fl.Value) -> fl.Value:
        return found

    def on_host(self, found: PyTree, ids: Sequence[Hashable]) -> Any:
        clients = [client for piece in found for client in piece]
        batches = [batch for client in clients for batch in client]
        names = {"loss": None, **(batches[0] if batches else {})}
        columns = {k: np.concatenate([x[k] for x in batches] or [[]]) for k in names}
        measures = self.trainer.measures(training=False)
        for name in columns.keys() & measures.formulas.keys():
            if measures.may_mix(name) and np.isnan(columns[name]).any():
                cause = measures.formulas[name].inexact or dependence.STATISTIC
                raise ValueError(
                    f"An example's `{name}` depends on the others in its batch, since "
                    f"{cause}. Return what depends on the example alone, and compute "
                    "the rest from the data frame."
                )
        sizes = [sum(len(batch["loss"]) for batch in client) for client in clients]
        return _frame(columns, _index(ids).repeat(sizes)).reset_index()


def pieces(data: fl.SequenceType, cohort: CohortLike) -> list[slice]:
    """Divides a cohort, so that one long client does not pad the others' results."""
    starts, longest = [0], 0
    for i, length in enumerate(np.asarray(_lengths(data)(cohort)).tolist()):
        own = max(length, _LEAST_LENGTH)
        longest = max(longest, own)
        if i and (i + 1 - starts[-1]) * longest > _ROOM:
            starts.append(i)
            longest = own
    return list(map(slice, starts, [*starts[1:], None]))


@functools.cache
def _lengths(data: fl.SequenceType) -> fl.Computation:
    def length(elements: Dataset) -> jax.Array:
        return elements.length

    @fl.federated_computation(fl.FederatedType(data, fl.CLIENTS))
    def lengths(cohort: fl.Value) -> fl.Value:
        return tff_xla.federated_stack(apply(length, cohort))

    return lengths


def require_exact(trainer: Trainer, metrics: Metrics) -> None:
    """Refuses metrics that `Result.metrics` has left out."""
    for name, formula in trainer.measures(training=False).formulas.items():
        if not formula.inexact or not isinstance(metrics, Mapping):
            continue
        if isinstance(metrics[name], jax.core.Tracer):
            continue
        examples = np.asarray(metrics["examples"])
        if np.isnan(np.asarray(metrics[name])[examples > 1]).any():
            subject = "The loss" if name == "loss" else f"The metric `{name}`"
            raise ValueError(
                f"{subject} would depend on the batches, since {formula.inexact}. Only "
                "a function of sums, maxima and minima over the examples can be put "
                "together from batches. Return a row for each example in its place, "
                "and compute it from `evaluation.per_example(state, clients)`."
            )


def _index(ids: Sequence[Hashable]) -> Any:
    import pandas as pd

    return pd.Index(list(ids), name="client", tupleize_cols=False)


def _frame(arrays: Mapping[str, np.ndarray], index: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(
        {k: list(x) if x.ndim > 1 else x for k, x in arrays.items()}, index
    )
