"""Finds the sums behind a metric that a client's step passes on unchanged.

Such a metric is computed from the sums over all the clients, and not as a mean of the
clients' values. It is recognised by the identity of its tracer.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from tff_xla.learning._federated import Metrics
from tff_xla.learning._metrics import Formula, Measures, Totals
from tff_xla.learning._metrics.totals import Parts


class Measured(NamedTuple):
    """Metrics that a client's step was given, and what they were computed from."""

    metrics: Metrics
    measures: Measures
    totals: Totals


class Origins(list[Measured]):
    """All the metrics that one trace of a client's step has been given."""

    def metrics(self, measures: Measures, totals: Totals) -> Metrics:
        """Returns the metrics of some sums, and notes where they are from."""
        metrics = {k: x.astype(float) for k, x in measures.values(totals).items()}
        metrics["examples"] = totals.examples.astype(jnp.int32)
        self.append(Measured(metrics, measures, totals))
        return dict(metrics)

    def of_count(self, examples: Any) -> Measured | None:
        """Returns where a count is from, if it is one that the step was given."""
        known = (x for x in self if x.metrics["examples"] is examples)
        return next(known, None)

    def of_metric(self, metric: Any, examples: Any) -> tuple[Formula, Parts] | None:
        """Returns what a reported metric was computed from, if it is the model's."""
        for metrics, measures, totals in self:
            for name, formula in measures.formulas.items():
                # A step that reports its own `examples` chooses the weights of means.
                reweighted = formula.is_mean and metrics["examples"] is not examples
                if metrics[name] is metric and not reweighted:
                    return formula, totals.parts(name)
        return None
