"""Fits optax's optimizers to federated use: their closures, keys and gradients."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from tff_xla.learning._algorithms.values import named_by
from tff_xla.learning._federated import PyTree, holds, is_key

_DRAWS = frozenset({"random_bits", "random_gamma", "threefry2x32"})  # JAX primitives.


class Optimizer(Protocol):
    """An `optax.GradientTransformation`, such as `optax.sgd(0.1)`."""

    def init(self, params: PyTree, /) -> PyTree: ...
    def update(self, grads: PyTree, state: PyTree, params: PyTree, /) -> PyTree: ...


# A function gets the values that it names, and `round`, from 0 on.
OptimizerLike = Optimizer | Callable[..., Optimizer]


def made(
    name: str, given: Any, values: Mapping[str, Any], round: jax.Array
) -> Optimizer:
    """Returns the optimizer that the argument `name` stands for in a round."""
    if callable(given):
        parameters = inspect.signature(given).parameters
        first, named = next(iter(parameters), None), named_by(given, values)
        if first in named or first is None:
            given = given(**named_by(given, {**values, "round": round}))
        elif first == "learning_rate":  # `optax.sgd` would take the round for that.
            pass
        elif values and first != "round":
            raise ValueError(
                f"`{name}` takes {first!r}, which is not `round` or one of the values "
                f"that it can see: {[*values]}."
            )
        else:
            given = given(round, **named)
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise TypeError(
            f"`{name}` must be an optimizer, such as `optax.sgd(0.1)`, got {given!r}."
        )
    return given


def takes_examples(state: PyTree) -> bool:
    """Tells from its state whether an optimizer takes each example's gradient."""
    return holds(state, optax.contrib.DifferentiallyPrivateAggregateState)


def start(optimizer: Optimizer, params: PyTree, key: jax.Array) -> PyTree:
    """Returns a client's first optimizer state, with `key` mixed into its keys.

    Without that, an optimizer that adds noise would add the same on every client and in
    every round. Plain integers can look like a key, so an update is traced to see
    whether any random numbers really depend on them.
    """
    state = optimizer.init(params)
    leaves, tree = jax.tree.flatten(state)
    places = [i for i, leaf in enumerate(leaves) if _may_be_key(leaf)]

    def with_keys(keys: list[jax.Array]) -> PyTree:
        new = dict(zip(places, keys, strict=True))
        return jax.tree.unflatten(tree, [new.get(i, x) for i, x in enumerate(leaves)])

    def update(keys: list[jax.Array]) -> None:
        grads = params
        if takes_examples(state):
            grads = jax.tree.map(lambda w: w[None], params)
        optimizer.update(grads, with_keys(keys), params)

    keys = [leaves[i] for i in places]
    keyed = _draws(jax.make_jaxpr(update)(keys).jaxpr)
    if not all(keyed):
        warnings.warn(
            "`client_optimizer` draws random numbers from a key that is not in its "
            "state, so all clients get the same ones. Keep the key in the state, as "
            "`optax.add_noise` does.",
            stacklevel=1,
        )
    if not any(keyed):
        return state
    salt = jax.random.bits(key, (2,), jnp.uint32)
    return with_keys([_salted(old, salt) for old in keys])


def _may_be_key(leaf: PyTree) -> bool:
    """Tells whether it is a key, or integers such as `jax.random.PRNGKey` gives."""
    if not hasattr(leaf, "dtype"):
        return False
    raw = jax.eval_shape(lambda: jax.random.PRNGKey(0))
    return is_key(leaf) or (leaf.dtype, leaf.shape[-1:]) == (raw.dtype, raw.shape)


def _salted(keys: jax.Array, salt: jax.Array) -> jax.Array:
    if not is_key(keys):
        return jax.random.key_data(_salted(jax.random.wrap_key_data(keys), salt))
    if keys.ndim:
        return jax.vmap(_salted, (0, None))(keys, salt)
    return jax.random.fold_in(jax.random.fold_in(keys, salt[0]), salt[1])


def _draws(jaxpr: core.Jaxpr) -> list[bool]:
    """Tells, for each equation that draws, whether the jaxpr's arguments reach it."""
    reached, found = set(map(id, jaxpr.invars)), []
    for eqn in jaxpr.eqns:
        is_reached = not reached.isdisjoint(map(id, eqn.invars))
        if is_reached:
            reached.update(map(id, eqn.outvars))
        if _is_random(eqn):
            found.append(is_reached)
    return found


def _is_random(eqn: core.JaxprEqn) -> bool:
    inner = core.jaxprs_in_params(eqn.params)
    return eqn.primitive.name in _DRAWS or any(
        _is_random(part) for jaxpr in inner for part in jaxpr.eqns
    )
