"""Ways to combine the clients' updates. Each `inner` is `mean()` by default."""

import fractions
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import mechanisms
from tff_xla.learning._federated import Keys, apply


class _Fields(NamedTuple):
    aggregate: Callable[[Any, Any, Any, Keys], tuple[Any, Any, dict[str, Any]]]
    initialize: Callable[[Any], Any] = lambda update: None
    noise_multiplier: float | None = None


class Aggregator(_Fields):
    """A way to combine the clients' updates, with state of its own.

    Attributes:
        aggregate: `aggregate(state, updates, weights, keys)` is federated code. It
            returns `(state, result, metrics)`: two values at the server, and a dict
            of more. A client with the weight 0 has nothing to say.
        initialize: Returns the first state, given a pytree like an update.
        noise_multiplier: `None`, unless the result is differentially private. One
            that calls a private aggregator need not repeat it.
    """

    __slots__ = ()

    @property
    def aggregate(self) -> Callable[..., tuple[Any, Any, dict[str, Any]]]:  # type: ignore[override]
        return self._announcing(super().aggregate)

    @property
    def initialize(self) -> Callable[[Any], Any]:  # type: ignore[override]
        return self._announcing(super().initialize)

    def _announcing(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if self.noise_multiplier is None:
            return fn
        return mechanisms.announcing(fn, mechanisms.Mechanism(self.noise_multiplier))


def checked(name: str, value: Any) -> Aggregator:
    """Returns the aggregator that an argument means: `median` stands for `median()`."""
    made: Any = value or mean()
    if not hasattr(made, "aggregate"):
        try:
            inspect.signature(made).bind()
        except (TypeError, ValueError):
            pass
        else:
            made = made()
    if isinstance(made, type) or not hasattr(made, "aggregate"):
        raise TypeError(
            f"`{name}` must be an aggregator, such as `learning.clip(1.0)` with its "
            f"arguments or `learning.Aggregator(aggregate)`, got {value!r}."
        )
    return made


def mean(*, weighted: bool = True) -> Aggregator:
    """The mean, by the clients' numbers of examples or not. Of no clients it is 0."""

    def weigh(update: Any, weight: jax.Array) -> Any:
        weight = weight if weighted else (weight > 0).astype(weight.dtype)
        return jax.tree.map(lambda x: x * weight.astype(x.dtype), update), weight

    def divide(sums: Any) -> Any:
        total, weight = sums
        weight = jnp.where(weight > 0, weight, 1)
        return jax.tree.map(lambda x: x / weight.astype(x.dtype), total)

    def aggregate(state: Any, updates: Any, weights: Any, keys: Keys) -> Any:
        sums = fl.federated_sum(apply(weigh, updates, weights))
        return state, apply(divide, sums), {}

    return Aggregator(aggregate)


def median() -> Aggregator:
    """The median of each coordinate, unweighted (Yin et al., 2018)."""
    return _middle_mean(lambda count: (count - 1) // 2)


def trimmed_mean(fraction: float) -> Aggregator:
    """The unweighted mean of each coordinate, without `fraction` at either end."""
    exact = fractions.Fraction(_checks.within("fraction", fraction, 0, 0.5))
    top, bottom = exact.limit_denominator(10_000).as_integer_ratio()  # 0.7 * 10 is 7.
    return _middle_mean(lambda n: jnp.minimum(n * top // bottom, (n - 1) // 2))


def _middle_mean(trimmed: Callable[[jax.Array], jax.Array]) -> Aggregator:
    def middle(updates: Any, weights: jax.Array) -> Any:
        present = weights > 0
        count = present.sum()
        cut, rank = trimmed(count), jnp.arange(weights.shape[0])
        kept = (cut <= rank) & (rank < count - cut) & (count > 0)

        def coordinates(x: jax.Array) -> jax.Array:
            x = jnp.moveaxis(x, 0, -1)
            ordered = jnp.sort(jnp.where(present, x, jnp.nan))  # NaN sorts last.
            return jnp.where(kept, ordered, 0).sum(-1) / jnp.maximum(kept.sum(), 1)

        return jax.tree.map(coordinates, updates)

    def aggregate(state: Any, updates: Any, weights: Any, keys: Keys) -> Any:
        stacks = tff_xla.federated_stack(updates), tff_xla.federated_stack(weights)
        return state, apply(middle, *stacks), {}

    return Aggregator(aggregate)


def zero_non_finite(inner: Aggregator | None = None) -> Aggregator:
    """Gives an update with a NaN or an infinity the value and the weight 0.

    The metric `non_finite` counts those.
    """
    inner = checked("inner", inner)

    def aggregate(state: Any, updates: Any, weights: Any, keys: Keys) -> Any:
        updates, weights, dropped = apply(drop_non_finite, updates, weights)
        state, result, metrics = inner.aggregate(state, updates, weights, keys)
        return state, result, joined({"non_finite": fl.federated_sum(dropped)}, metrics)

    return inner._replace(aggregate=aggregate)


def quantize(bits: int, inner: Aggregator | None = None) -> Aggregator:
    """Rounds each tensor, at random and without bias, to 2**`bits` levels.

    The levels run evenly from its minimum to its maximum (Suresh et al., 2017).
    """
    inner = checked("inner", inner)
    steps = 2 ** _checks.within("bits", _checks.count("bits", bits), 1, 25) - 1

    def tensor(x: jax.Array, key: jax.Array) -> jax.Array:
        low = x.min(initial=jnp.inf)
        step = (x.max(initial=-jnp.inf) - low) / steps
        place = (x - low) / jnp.where(step > 0, step, 1)
        up = jax.random.uniform(key, x.shape, x.dtype) < place % 1
        return low + step * jnp.minimum(jnp.floor(place) + up, steps)

    def quantized(update: Any, key: jax.Array) -> Any:
        return jax.tree.map(tensor, update, keys_like(update, key))

    def aggregate(state: Any, updates: Any, weights: Any, keys: Keys) -> Any:
        own, keys = keys.split()
        updates = apply(quantized, updates, own.clients)
        return inner.aggregate(state, updates, weights, keys)

    return inner._replace(aggregate=aggregate)


def is_finite(tree: Any) -> jax.Array:
    """Tells whether a pytree has no NaN and no infinity."""
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool).all()


def drop_non_finite(update: Any, weight: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    """Returns the update and its weight, or zeros; and 1 if it was dropped."""
    finite = is_finite(update)
    update, weight = jax.tree.map(lambda x: jnp.where(finite, x, 0), (update, weight))
    return update, weight, (~finite).astype(jnp.int32)


def keys_like(tree: Any, key: jax.Array) -> Any:
    """Returns a key for each array of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, jax.random.split(key, len(leaves)))


def joined(outer: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    """Merges metrics. If any name is taken, those of `inner` get a prefix."""
    while outer.keys() & inner.keys():
        inner = {f"inner_{name}": value for name, value in inner.items()}
    return outer | inner
