"""What all the clients of a process have in common, in training and in evaluation."""

import functools
from typing import NamedTuple

import jax

from tff_xla.learning._algorithms.batching import Batching
from tff_xla.learning._federated import Dataset, PyTree
from tff_xla.learning._metrics import Measures, Totals
from tff_xla.learning._models.model import Model, Weights

# Each use of a client's key folds in a number of its own, so that no two draw alike.
# 0 and 1 are taken: `Batching.reduce` splits the key, for the order and for the steps.
# A change to these numbers changes the results of stored runs that are resumed.
EVALUATION_STREAM = 2  # For `Trainer.evaluate`.
OPTIMIZER_STREAM = 3  # Mixed into the keys in the state of a client's optimizer.
USER_STREAM = 4  # Gives `Client.key`.
LATER_PASSES_STREAM = 5  # The second pass over the data. The third has 6, and so on.


class Message(NamedTuple):
    """What the server sends to each client."""

    round: jax.Array
    weights: Weights
    shared: PyTree
    values: dict[str, jax.Array]


class Trainer:
    """What all the clients of a process share. It is made outside of any trace."""

    def __init__(self, model: Model, batching: Batching, trains: bool = True) -> None:
        self.model, self.batching = model, batching
        self.counted_by: set[str] = set()  # The values that are epochs or steps.
        self._measures = {trains: model._measures(training=trains)}

    def measures(self, training: bool) -> Measures:
        """Returns how the metrics of batches add up."""
        if training not in self._measures:
            self._measures[training] = self.model._measures(training)
        return self._measures[training]

    def evaluate(self, weights: Weights, data: Dataset, key: jax.Array) -> Totals:
        """Returns the sums of the metrics over a client's data."""
        measures, once = self.measures(False), Batching(self.batching.batch_size)

        def step(totals: Totals, batch: PyTree, key: jax.Array) -> Totals:
            forward = functools.partial(
                self.model._forward, weights, key=key, training=False
            )
            return totals.add(measures.run(forward, batch)[1][0])

        key = jax.random.fold_in(key, EVALUATION_STREAM)
        return once.reduce(data, key, measures.zero(), step)[0]
