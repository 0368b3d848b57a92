"""`Noise`, the state of a private aggregator, and the one step that adds noise.

A wrapper has to keep the state of what it wraps. So an aggregator is private exactly if
its state holds a `Noise`, which says how much noise it adds.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from federated_language import Value

import tff_xla
from tff_xla.learning._federated import Keys, PyTree, apply, map_nodes, nodes


class Settings(NamedTuple):
    """The arguments of a private aggregator. One that does not apply is 0."""

    noise_multiplier: Any
    clip_norm: Any
    cohort_size: Any
    period: Any  # For DP-FTRL, the rounds in one pass over the clients.


class Noise(NamedTuple):
    """The state of one Gaussian mechanism. Checkpoints hold the fields' names."""

    settings: Settings  # Those of the last release, or of the first.
    norm: Any  # The bound on the next updates, which may adapt.
    place: Any  # How many rounds DP-FTRL's current tree has had,
    tree: Any  # and the key of that tree.
    releases: Any  # How many noised results there have been, for the keys.
    salt: Any  # Sets this noise apart from that of other runs with the same seed.


class Declared(NamedTuple):
    """The state of a user's aggregator that adds its own noise."""

    own: PyTree
    noise: Noise


class Release(NamedTuple):
    """The argument of a step that adds noise. `leaks.py` knows it by these names."""

    noise_state: Any
    key: Any
    bounded_sums: Any
    already_noised: Any


def first(
    multiplier: float, clip_norm: float = 0, cohort_size: float = 0, period: int = 0
) -> Noise:
    """Returns the state of a mechanism that has released nothing."""
    sizes = map(np.float32, (multiplier, clip_norm, cohort_size))
    settings = Settings(*sizes, np.int32(period))  # type: ignore[call-arg]
    zero, tree = np.int32(0), np.zeros(2, np.uint32)
    return Noise(settings, settings.clip_norm, zero, tree, zero, np.uint32(0))


@dataclasses.dataclass(frozen=True)
class Start:
    """An `initialize` whose state is known to hold a `Noise`."""

    noise: Noise
    own: Callable[[PyTree], PyTree] | None = None  # That of a user's aggregator.

    def __call__(self, update: PyTree) -> PyTree:
        if self.own is None:
            return self.noise
        own = self.own(update)
        # If it calls a private aggregator, that one keeps the count.
        return own if nodes(own, Noise) else Declared(own, self.noise)


def found_in(tree: PyTree) -> list[Noise]:
    """Returns the states of the private aggregators in any pytree, on the host."""
    return jax.tree.map(np.asarray, nodes(tree, Noise))


def replaced(tree: PyTree, states: Iterable[Noise]) -> PyTree:
    """Returns a pytree with other states in the places of those `found_in` it."""
    each = iter(states)
    return map_nodes(lambda _: next(each), tree, Noise)


def salted(tree: PyTree, params: PyTree) -> PyTree:
    """Sets the salts from the weights, unless noise has been released already.

    A second stage may have the first one's seed and rounds, but starts from its result.
    """
    states = nodes(tree, Noise)
    salt = jax.lax.cond(
        states[0].releases == 0, _hashed, lambda _: states[0].salt, params
    )
    each = (x._replace(salt=salt ^ np.uint32(i)) for i, x in enumerate(states))
    return replaced(tree, each)


def _hashed(params: PyTree) -> jax.Array:
    """Returns a hash of the weights' bits, which is 0 for zeros."""
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(jax.lax.stop_gradient(params)):
        floats = jnp.ravel(leaf).real.astype(jnp.float32)
        bits = jax.lax.bitcast_convert_type(floats, jnp.uint32)
        odd = 2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1
        total = 31 * total + ((bits ^ (bits >> 16)) * odd).sum(dtype=jnp.uint32)
    return total


def release(
    add_noise: Callable[[Release], tuple[Noise, PyTree]],
    settings: Settings,
    given: Release,
) -> Value:
    """Runs `add_noise` at the server with a new key, and counts it in the state."""

    def counted(given: Release) -> tuple[Noise, PyTree]:
        state, result = add_noise(given._replace(key=_own_key(*given[:2])))
        return state._replace(settings=settings, releases=state.releases + 1), result

    counted.__name__ = add_noise.__name__
    fields = (fl.federated_value((), fl.SERVER) if x is None else x for x in given)
    return fl.federated_map(
        tff_xla.computation(counted), fl.federated_zip(Release(*fields))
    )


def _own_key(state: Noise, key: jax.Array) -> jax.Array:
    """Returns a key that no other release has, even if `key` repeats."""
    return jax.random.fold_in(jax.random.fold_in(key, state.salt), state.releases)


def declared(
    aggregate: Callable[..., Any],
    settings: Settings,
    state: Value,
    updates: Value,
    weights: Value,
    keys: Keys,
) -> Any:
    """Runs an aggregator that says it adds noise, and takes its word for it."""
    if getattr(state.type_signature.member, "python_container", None) is not Declared:
        return aggregate(state, updates, weights, keys)

    def nothing(*_: PyTree) -> jax.Array:
        return jnp.int32(0)

    def passed_on(given: Release) -> tuple[Noise, PyTree]:
        return given.noise_state, given.already_noised

    clients = apply(_own_key, fl.federated_broadcast(state.noise), keys.clients)
    fresh = Keys(apply(_own_key, state.noise, keys.server), clients)
    own, result, metrics = aggregate(state.own, updates, weights, fresh)
    # This sum shows `leaks.py` what the updates depend on.
    sums = fl.federated_sum(apply(nothing, updates, weights))
    given = Release(state.noise, keys.server, sums, fl.federated_zip((own, result)))
    noise, (own, result) = release(passed_on, settings, given)
    return fl.federated_zip(Declared(own, noise)), result, metrics


def together(multipliers: Iterable[Any]) -> float:
    """Returns the multiplier of one mechanism that is as private as these together."""
    # Through a string, so that the float32 of 1.1 is accounted for as 1.1.
    each = [float(str(np.float32(x))) for x in multipliers]
    if len(each) == 1 or 0 in each:
        return min(each)
    return sum(x**-2 for x in each) ** -0.5
