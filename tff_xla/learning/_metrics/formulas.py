"""How one metric is added up over batches and clients, and then computed."""

import dataclasses

import jax
import jax.numpy as jnp

from tff_xla.learning._metrics import layouts
from tff_xla.learning._metrics.programs import Program
from tff_xla.learning._metrics.totals import Parts, wide


@dataclasses.dataclass(frozen=True)
class Formula:
    """By default a metric is a mean, and so batches count by their sizes."""

    layout: layouts.Layout = ()
    degree: int = 0  # It is 1 for a sum.
    program: Program | None = None  # For any other function of sums.
    inexact: str = ""  # Why the mean over the batches is not that of all examples.
    whole: bool = False  # Whether it counts something, which a float32 would round.

    @property
    def is_mean(self) -> bool:
        return not self.degree and not self.program

    def zero(self) -> Parts:
        """Returns the parts for no examples."""
        if not self.program:
            return self.weighted(jnp.zeros(layouts.reported_shape(self.layout)), 0)
        sums = tuple(jnp.zeros(tap.shape) for tap in self.program.sums)
        maxima = tuple(jnp.full(tap.shape, -jnp.inf) for tap in self.program.maxima)
        return Parts(0, sums, maxima)

    def weighted(self, value: jax.Array, count: jax.Array | int) -> Parts:
        """Returns the parts for a value of `count` examples, if there is no program."""
        count = wide(count)
        total = wide(value) * (_power(count, 1 - self.degree) if self.degree else count)
        return Parts(count, (total, count > 0) if self.inexact else (total,))

    def value(self, name: str, parts: Parts) -> jax.Array:
        """Returns the metric as a float64, which is NaN if there were no examples."""
        if self.program:
            value = layouts.mean(name, self.program.run(parts), self.layout)
        else:
            value = parts.sums[0] / _power(parts.count, 1 - self.degree)
        return jnp.where(parts.count > 0, value, jnp.nan)

    def is_exact(self, parts: Parts) -> jax.Array:
        """Tells whether `value` is that of all the examples as one batch."""
        return parts.sums[1] <= 1 if self.inexact else jnp.bool_(True)


def _power(count: jax.Array, exponent: int) -> jax.Array:
    return jnp.where(count > 0, count, 1) ** exponent
