"""How a client goes through its data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._federated import Dataset, PyTree, T
from tff_xla.learning._metrics.measures import size_of

Count = int | str | jax.Array  # A string is the name of a value.


@dataclasses.dataclass
class Batching:
    """The size and the order of the batches, and how many there are."""

    batch_size: int | None  # `None` if the data are batches already.
    epochs: Any = 1  # A `Count`.
    shuffle: bool = False
    steps: Any = None  # A `Count`, which takes the place of `epochs`.

    def __post_init__(self) -> None:
        if self.steps is not None and not (
            type(self.epochs) is int and self.epochs == 1
        ):
            raise ValueError("Give either `epochs` or `steps`, not both.")
        for name in "epochs", "steps", "batch_size":
            value = getattr(self, name)
            may_vary = name != "batch_size" and isinstance(value, str | jax.core.Tracer)
            if not may_vary and (value is not None or name == "epochs"):
                setattr(self, name, _checks.count(name, value))

    def settings(self) -> dict[str, Any]:
        """Returns its plain arguments."""
        named = dataclasses.asdict(self)
        return {k: x for k, x in named.items() if k != "steps" or x is not None}

    def size(self, data: Dataset) -> jax.Array:
        """Returns the number of examples."""
        if self.batch_size is not None:
            return data.length
        return data.reduce(jnp.int32(0), lambda total, batch: total + size_of(batch))

    def reduce(
        self, data: Dataset, key: jax.Array, initial: T, step: Callable[..., T]
    ) -> tuple[T, jax.Array]:
        """Folds `step(carry, batch, key)` over the batches, and counts the steps."""
        order_key, step_key = jax.random.split(key)

        def counted(both: tuple[T, jax.Array], batch: PyTree) -> tuple[T, jax.Array]:
            carry, steps = both
            # An empty batch is traced on its own, so a symbolic size is never 0.
            rows = jax.tree.leaves(batch)[0].shape[0]
            if not jax.export.is_symbolic_dim(rows) and rows == 0:
                return both
            return step(carry, batch, jax.random.fold_in(step_key, steps)), steps + 1

        def epoch(number: Any, both: tuple[T, jax.Array]) -> tuple[T, jax.Array]:
            batches = data
            if self.shuffle:
                batches = batches.shuffle(jax.random.fold_in(order_key, number))
            if self.batch_size is not None:
                batches = batches.batch(self.batch_size)
            if self.steps is not None:
                batches = batches.take(jnp.int32(self.steps) - both[1])
            return batches.reduce(both, counted)

        start = initial, jnp.int32(0)
        if self.steps is not None:
            steps = jnp.int32(self.steps)
            # Epochs bound it too, in case all that it takes are empty batches.
            most = jnp.where(self.size(data) > 0, steps + data.length, 0)
            return jax.lax.while_loop(
                lambda x: (x[1][1] < steps) & (x[0] < most),
                lambda x: (x[0] + 1, epoch(*x)),
                (jnp.int32(0), start),
            )[1]
        if not isinstance(self.epochs, int):
            return jax.lax.fori_loop(np.int32(0), jnp.int32(self.epochs), epoch, start)
        if self.epochs == 1:
            return epoch(0, start)
        return jax.lax.fori_loop(0, self.epochs, epoch, start)
