"""Fits optax's optimizers to federated use: their closures, keys and gradients."""

import warnings
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import optax

import tff_xla
from tff_xla.learning import _checks

_DRAWS = frozenset({"random_bits", "random_gamma", "threefry2x32"})


def for_server(optimizer: Any, params: Any) -> optax.GradientTransformation:
    """Returns the optimizer with its Python variables fixed as they are."""
    _checks.optimizer("server_optimizer", optimizer)
    if takes_examples(jax.eval_shape(optimizer.init, params)):
        raise ValueError(
            "`server_optimizer` needs a gradient for each example, as `optax.contrib."
            "dpsgd` does, but the server has only their aggregate. Make it the client "
            "optimizer, or use `aggregator=learning.private_mean(...)`."
        )
    return optax.GradientTransformation(
        tff_xla.capture(optimizer.init), tff_xla.capture(optimizer.update)
    )


def takes_examples(state: Any) -> bool:
    """Tells from its state whether an optimizer takes each example's gradient."""

    def is_private(node: Any) -> bool:
        return isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState)

    return any(map(is_private, jax.tree.leaves(state, is_private)))


def start(optimizer: optax.GradientTransformation, params: Any, key: jax.Array) -> Any:
    """Returns a client's first optimizer state, with `key` mixed into its keys."""
    state = optimizer.init(params)
    leaves, tree = jax.tree.flatten(state)
    places = [i for i, leaf in enumerate(leaves) if _may_be_key(leaf)]

    def with_keys(keys: list[Any]) -> Any:
        new = dict(zip(places, keys, strict=True))
        return jax.tree.unflatten(tree, [new.get(i, x) for i, x in enumerate(leaves)])

    def update(keys: list[Any]) -> None:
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


def _is_typed(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _may_be_key(leaf: Any) -> bool:
    """`jax.random.PRNGKey` gives plain integers."""
    if not hasattr(leaf, "dtype"):
        return False
    raw = jax.eval_shape(lambda: jax.random.PRNGKey(0))
    return _is_typed(leaf) or (leaf.dtype, leaf.shape[-1:]) == (raw.dtype, raw.shape)


def _salted(keys: jax.Array, salt: jax.Array) -> jax.Array:
    if not _is_typed(keys):
        return jax.random.key_data(_salted(jax.random.wrap_key_data(keys), salt))
    if keys.ndim:
        return jax.vmap(_salted, (0, None))(keys, salt)
    return jax.random.fold_in(jax.random.fold_in(keys, salt[0]), salt[1])


def _draws(jaxpr: Any) -> list[bool]:
    """Tells, for each equation that draws, whether the jaxpr's arguments reach it."""
    reached, found = set(map(id, jaxpr.invars)), []
    for eqn in jaxpr.eqns:
        is_reached = not reached.isdisjoint(map(id, eqn.invars))
        if is_reached:
            reached.update(map(id, eqn.outvars))
        if _is_random(eqn):
            found.append(is_reached)
    return found


def _is_random(eqn: Any) -> bool:
    inner = jax.extend.core.jaxprs_in_params(eqn.params)
    return eqn.primitive.name in _DRAWS or any(
        _is_random(part) for jaxpr in inner for part in jaxpr.eqns
    )
