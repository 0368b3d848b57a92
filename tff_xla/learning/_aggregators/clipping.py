"""Aggregators that bound each update's L2 norm."""

from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._aggregators import mechanisms
from tff_xla.learning._aggregators.aggregators import Aggregator, checked, joined
from tff_xla.learning._federated import Keys, apply

_LEAK = (
    "`adaptive_clip` learns its norm without noise, which would leak through a private "
    "aggregator. Use the `quantile` of `private_mean`."
)


def clip(norm: float, inner: Aggregator | None = None) -> Aggregator:
    """Scales each update down to at most `norm`. The metric `clipped` counts those."""
    inner, norm = checked("inner", inner), _checks.positive("norm", norm)

    def clip_update(update: Any) -> Any:
        return clipped(update, norm)

    def aggregate(state: Any, updates: Any, weights: Any, keys: Keys) -> Any:
        updates, above = apply(clip_update, updates)
        state, result, metrics = inner.aggregate(state, updates, weights, keys)
        return state, result, joined({"clipped": fl.federated_sum(above)}, metrics)

    return inner._replace(aggregate=aggregate)


def adaptive_clip(
    initial_norm: float,
    inner: Aggregator | None = None,
    *,
    quantile: float = 0.5,
    learning_rate: float = 0.2,
) -> Aggregator:
    """Clips to a norm that follows a quantile of the updates' (Andrew et al., 2021).

    The metrics are the round's `clip_norm`, and the count of updates `clipped`.
    """
    inner = checked("inner", inner)
    initial = _checks.positive("initial_norm", initial_norm)
    quantile = _checks.within("quantile", quantile, 0, 1)
    learning_rate = _checks.positive("learning_rate", learning_rate)
    if inner.noise_multiplier is not None:
        raise ValueError(_LEAK)

    def clip_update(update: Any, weight: jax.Array, norm: jax.Array) -> Any:
        update, above = clipped(update, norm)
        return update, (above, (weight > 0).astype(jnp.int32))

    def adapt(norm: jax.Array, above: jax.Array, count: jax.Array) -> jax.Array:
        below = jnp.where(count > 0, 1 - above / jnp.maximum(count, 1), quantile)
        return moved(norm, below, quantile, learning_rate)

    def aggregate(state: Any, updates: Any, weights: Any, keys: Keys) -> Any:
        norm, rest = state
        shared = fl.federated_broadcast(norm)
        updates, counts = apply(clip_update, updates, weights, shared)
        above, count = fl.federated_sum(counts)
        with mechanisms.listening(lambda _: mechanisms.leak(_LEAK, declared=False)):
            rest, result, metrics = inner.aggregate(rest, updates, weights, keys)
        state = fl.federated_zip((apply(adapt, norm, above, count), rest))
        return state, result, joined({"clip_norm": norm, "clipped": above}, metrics)

    return Aggregator(aggregate, lambda x: (np.float32(initial), inner.initialize(x)))


def clipped(update: Any, norm: Any) -> tuple[Any, jax.Array]:
    """Returns the update within `norm`, and 1 if it was not."""
    square = sum(jnp.sum((x * jnp.conj(x)).real) for x in jax.tree.leaves(update))
    above = square > norm * norm
    # The inner `where` keeps the derivative finite for an update of 0.
    scale = jnp.where(above, norm / jnp.sqrt(jnp.where(above, square, 1)), 1)
    update = jax.tree.map(lambda x: x * scale.astype(x.dtype), update)
    return update, above.astype(jnp.int32)


def moved(norm: jax.Array, below: jax.Array, quantile: float, rate: float) -> jax.Array:
    """Returns the next norm, when the share `below` of the updates was within it."""
    return (norm * jnp.exp(-rate * (below - quantile))).astype(norm.dtype)
