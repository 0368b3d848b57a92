"""The sums that metrics are made of, which add up over batches and over clients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning._federated import apply


def wide(x: Any) -> jax.Array:
    """Returns a float64, in which counts are exact and long sums do not drift.

    A local computation can ask for one even while `jax_enable_x64` is off.
    """
    return jnp.asarray(x, np.float64)


class Parts(NamedTuple):
    """What one metric is computed from."""

    count: Any  # Of the examples, or of the tokens.
    sums: tuple[Any, ...]
    maxima: tuple[Any, ...] = ()


class Totals(NamedTuple):
    """The number of examples, and the `Parts` of each metric. All are `wide`."""

    examples: jax.Array  # Or tokens, if the loss has a mask.
    sums: dict[str, tuple[jax.Array, ...]]  # The first of each is the count.
    maxima: dict[str, tuple[jax.Array, ...]]

    @classmethod
    def of(cls, examples: Any, parts: Mapping[str, Parts]) -> "Totals":
        sums = {name: (x.count, *x.sums) for name, x in parts.items()}
        maxima = {name: x.maxima for name, x in parts.items() if x.maxima}
        return jax.tree.map(wide, cls(examples, sums, maxima))

    def parts(self, name: str) -> Parts:
        count, *sums = self.sums[name]
        return Parts(count, tuple(sums), self.maxima.get(name, ()))

    def add(self, other: "Totals") -> "Totals":
        """Returns the totals of both."""
        examples, sums = jax.tree.map(jnp.add, self[:2], other[:2])
        return Totals(examples, sums, jax.tree.map(jnp.maximum, self[2], other[2]))

    def unstacked(self) -> "Totals":
        """Returns the totals of all, given arrays with a row for each."""
        examples, sums = jax.tree.map(lambda x: x.sum(0), self[:2])
        return Totals(examples, sums, jax.tree.map(lambda x: x.max(0), self.maxima))


def over_clients(totals: fl.Value) -> fl.Value:
    """Returns the `Totals` of all the clients, at the server."""
    if not len(totals.maxima.type_signature.member):
        return fl.federated_sum(totals)
    sums = fl.federated_sum(apply(_without_maxima, totals))
    return apply(_with_maxima, sums, fl.federated_max(totals.maxima))


def _without_maxima(totals: Totals) -> Totals:
    return totals._replace(maxima={})


def _with_maxima(totals: Totals, maxima: dict[str, tuple[jax.Array, ...]]) -> Totals:
    return totals._replace(maxima=maxima)
