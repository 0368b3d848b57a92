"""A client's passes over its data."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._models import metric_axes


class Totals(NamedTuple):
    """Sums over examples, which add up over batches and over clients."""

    examples: Any
    sums: metric_axes.Metrics

    @classmethod
    def zero(cls, layouts: dict[str, metric_axes.Layout]) -> "Totals":
        sums = {name: jnp.zeros(metric_axes.kept(x)) for name, x in layouts.items()}
        return cls(jnp.int32(0), sums)

    def add(self, metrics: metric_axes.Metrics, size: Any) -> "Totals":
        sums = {name: x + metrics[name] * size for name, x in self.sums.items()}
        return Totals(self.examples + size, sums)

    def means(self) -> metric_axes.Metrics:
        """Returns the metrics, which are NaN if there were no examples."""
        count = jnp.maximum(self.examples, 1)  # Keeps derivatives finite.
        means = {
            name: jnp.where(self.examples > 0, x / count, jnp.nan)
            for name, x in self.sums.items()
        }
        return means | {"examples": self.examples}


def size_of(batch: Any) -> jax.Array:
    """Returns the number of examples in a batch, which may be short."""
    return jnp.asarray(jax.tree.leaves(batch)[0].shape[0], np.int32)


def _is_empty(batch: Any) -> bool:
    """An empty batch is traced on its own, so a symbolic size is never 0."""
    rows = jax.tree.leaves(batch)[0].shape[0]
    return not jax.export.is_symbolic_dim(rows) and rows == 0


@dataclasses.dataclass
class Epochs:
    """How a client goes through its data."""

    batch_size: int | None  # `None` if the data are batches already.
    epochs: int = 1
    shuffle: bool = False

    def __post_init__(self) -> None:
        self.epochs = _checks.count("epochs", self.epochs)
        if self.batch_size is not None:
            self.batch_size = _checks.count("batch_size", self.batch_size)

    def reduce(
        self, data: Any, key: jax.Array, initial: Any, step: Callable[..., Any]
    ) -> tuple[Any, jax.Array]:
        """Folds `step(carry, batch, key)` over the batches, and counts the steps."""
        order_key, step_key = jax.random.split(key)

        def counted(both: Any, batch: Any) -> Any:
            carry, steps = both
            if _is_empty(batch):
                return both
            return step(carry, batch, jax.random.fold_in(step_key, steps)), steps + 1

        def epoch(number: Any, both: Any) -> Any:
            batches = data
            if self.shuffle:
                batches = batches.shuffle(jax.random.fold_in(order_key, number))
            if self.batch_size is not None:
                batches = batches.batch(self.batch_size)
            return batches.reduce(both, counted)

        start = initial, jnp.int32(0)
        if self.epochs == 1:
            return epoch(0, start)
        return jax.lax.fori_loop(0, self.epochs, epoch, start)
