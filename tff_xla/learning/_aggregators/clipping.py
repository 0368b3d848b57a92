"""Aggregators that bound each update's L2 norm."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from federated_language import Value

from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators
from tff_xla.learning._aggregators.aggregators import (
    Aggregator,
    AggregatorLike,
    Masks,
    Result,
)
from tff_xla.learning._federated import Keys, PyTree, apply

_HUGE = 2.0**40


def clip(norm: float, inner: AggregatorLike = None) -> Aggregator:
    """Limits how far one client can move the model.

    An update whose L2 norm, over all its arrays, exceeds `norm` is scaled down to it.

    Args:
        norm: The largest norm allowed; positive.
        inner: Combines the clipped updates; `mean()` by default.

    Returns:
        An `Aggregator`. Its metric `clipped` is the number of updates scaled down in
        the round.

    Examples:
        >>> aggregator = learning.clip(2.0)
        >>> model = learning.Model(lambda w, x: w * x, 0.0, [0.0])  # The gradient is x.
        >>> process = learning.fed_sgd(
        ...     model, optax.sgd(1.0), batch_size=1, aggregator=aggregator
        ... )
        >>> state, metrics = process.next(process.initialize(), [[1.0], [8.0]])
        >>> float(state.params), int(metrics["clipped"])
        (-1.5, 1)
    """
    inner, norm = aggregators.checked("inner", inner), _checks.positive("norm", norm)

    def clip_update(update: PyTree) -> tuple[PyTree, jax.Array]:
        return clipped(update, norm)

    def aggregate(
        state: Value, updates: Value, weights: Value, keys: Keys, masks: Masks = None
    ) -> Result:
        updates, above = apply(clip_update, updates)
        state, result, metrics = aggregators.run(
            inner, state, updates, weights, keys, masks=masks
        )
        added = {"clipped": fl.federated_sum(above)}
        return state, result, aggregators.joined(added, metrics)

    return inner._replace(aggregate=aggregate)


def adaptive_clip(
    initial_norm: float,
    inner: AggregatorLike = None,
    *,
    quantile: float = 0.5,
    learning_rate: float = 0.2,
) -> Aggregator:
    """As `clip`, with a norm that is learned from the updates (Andrew et al., 2021).

    After each round the norm grows if too many updates were clipped, and shrinks if too
    few were. This is not private; `private_mean` has a `quantile` of its own.

    Args:
        initial_norm: The norm in the first round; positive.
        inner: Combines the clipped updates; `mean()` by default.
        quantile: The share of the updates that should be within the norm.
        learning_rate: How fast the norm changes: by at most this much of its logarithm
            in a round.

    Returns:
        An `Aggregator`. Its metrics are `clip_norm`, the norm that the round used, and
        `clipped`, the number of updates scaled down.

    Examples:
        >>> aggregator = learning.adaptive_clip(1.0)
        >>> model = learning.Model(lambda w, x: w * x, 0.0, [0.0])  # The gradient is x.
        >>> process = learning.fed_sgd(
        ...     model, optax.sgd(1.0), batch_size=1, aggregator=aggregator
        ... )
        >>> state, _ = process.next(process.initialize(), [[8.0]])
        >>> _, metrics = process.next(state, [[8.0]])
        >>> print(f"{metrics['clip_norm']:.2f}")
        1.11
    """
    inner = aggregators.checked("inner", inner)
    initial = _checks.positive("initial_norm", initial_norm)
    quantile = _checks.within("quantile", quantile, 0, 1)
    learning_rate = _checks.positive("learning_rate", learning_rate)
    if inner.noise_multiplier is not None:
        raise ValueError(
            "`adaptive_clip` learns its norm without noise, which would leak through a "
            "private aggregator. Use the `quantile` of `private_mean`."
        )

    def clip_update(update: PyTree, weight: jax.Array, norm: jax.Array) -> PyTree:
        update, above = clipped(update, norm)
        return update, (above, (weight > 0).astype(jnp.int32))

    def next_norm(norm: jax.Array, above: jax.Array, count: jax.Array) -> jax.Array:
        below = jnp.where(count > 0, 1 - above / jnp.maximum(count, 1), quantile)
        return adapt(norm, below, quantile, learning_rate)

    def aggregate(
        state: Value, updates: Value, weights: Value, keys: Keys, masks: Masks = None
    ) -> Result:
        norm, rest = state
        shared = fl.federated_broadcast(norm)
        updates, counts = apply(clip_update, updates, weights, shared)
        above, count = fl.federated_sum(counts)
        rest, result, metrics = aggregators.run(
            inner, rest, updates, weights, keys, masks=masks
        )
        state = fl.federated_zip((apply(next_norm, norm, above, count), rest))
        added = {"clip_norm": norm, "clipped": above}
        return state, result, aggregators.joined(added, metrics)

    return Aggregator(aggregate, lambda x: (np.float32(initial), inner.initialize(x)))


def clipped(update: PyTree, norm: float | jax.Array) -> tuple[PyTree, jax.Array]:
    """Returns the update within `norm`, and 1 if it was not."""
    leaves = jax.tree.leaves(update)
    peaks = [jnp.abs(x).max(initial=0) for x in jax.lax.stop_gradient(leaves)]
    peak = jnp.array(peaks).max(initial=0)
    # The squares of a finite update can overflow, so a huge one is scaled down first.
    unit = jnp.where(peak > _HUGE, peak, 1) ** -0.75
    scaled = (x * unit.astype(x.dtype) for x in leaves)
    square = sum(jnp.sum((x * jnp.conj(x)).real) for x in scaled)
    above = square > jnp.square(norm * unit)
    # The inner `where` keeps the derivative finite for an update of 0.
    scale = jnp.where(above, norm / jnp.sqrt(jnp.where(above, square, 1)), 1)
    unit = jnp.where(above, unit, 1)
    update = jax.tree.map(
        lambda x: x * unit.astype(x.dtype) * scale.astype(x.dtype), update
    )
    return update, jnp.asarray(above, jnp.int32)


def adapt(norm: jax.Array, below: jax.Array, quantile: float, rate: float) -> jax.Array:
    """Returns the next norm, when the share `below` of the updates was within it."""
    return (norm * jnp.exp(-rate * (below - quantile))).astype(norm.dtype)
