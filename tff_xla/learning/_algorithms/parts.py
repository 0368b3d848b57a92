"""Masks, by which a client trains and sends only a part of the weights.

A mask keeps its axes of length 1, so that one for whole rows stays small.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tff_xla.learning import _checks
from tff_xla.learning._federated import PyTree


def checked(name: str, mask: PyTree, params: PyTree) -> PyTree:
    """Returns a Boolean array of the same rank for each array of `params`."""
    shapes = {jax.tree_util.keystr(k): x.shape for k, x in _leaves(params)}
    given = {jax.tree_util.keystr(k): jnp.asarray(x) for k, x in _leaves(mask)}

    def like(keys: jax.tree_util.KeyPath, _: jax.Array) -> jax.ShapeDtypeStruct:
        shape = shapes[path := jax.tree_util.keystr(keys)]
        own = given[path].shape if path in given else ()
        if not own or (
            len(own) == len(shape)
            and all(m in (1, n) for m, n in zip(own, shape, strict=True))
        ):
            shape = own if path in given else shape
        return jax.ShapeDtypeStruct(shape, bool)

    if odd := [x.dtype for x in given.values() if x.dtype != bool]:
        raise TypeError(f"{name} must hold Booleans, not {odd[0]}. Write `mask != 0`.")
    try:
        mask = _checks.conformed(name, mask, jax.tree.map_with_path(like, params))
    except ValueError as error:
        raise ValueError(
            f"{error} A mask is a pytree like the weights. Each of its arrays is one "
            "Boolean, or has the weight's shape with 1 for any of the axes."
        ) from None
    return jax.tree.map(lambda m, x: m.reshape(m.shape or [1] * x.ndim), mask, params)


_leaves = jax.tree.leaves_with_path


def only(mask: PyTree, tree: PyTree) -> PyTree:
    """Returns `tree` with zeros outside the mask, or as it is if that is `None`."""
    if mask is None:
        return tree
    return jax.tree.map(
        lambda m, x: jnp.where(m, x, jnp.zeros((), x.dtype)), mask, tree
    )


def sizes(mask: PyTree, params: PyTree) -> list[jax.Array]:
    """Lists how many coordinates of each array are in the part."""
    return [
        m.sum(dtype=np.int64) * (math.prod(x.shape) // max(m.size, 1))
        for m, x in zip(jax.tree.leaves(mask), jax.tree.leaves(params), strict=True)
    ]


def trained(mask: PyTree, weight: jax.Array) -> PyTree:
    """Returns 1 for each coordinate that a client with data has trained."""
    return jax.tree.map(lambda m: (m & (weight > 0)).astype(np.int32), mask)


def held(moves: PyTree, new: PyTree, old: PyTree) -> PyTree:
    """Returns `new`, but `old` outside `moves` in each subtree that is like `moves`.

    Those are the weights themselves, and an optimizer's momentum and the like.
    """

    def is_gap(node: PyTree) -> bool:  # A weight that is left to another optimizer.
        return isinstance(node, optax.MaskedNode)

    def is_like(tree: PyTree) -> bool:
        own: object = jax.tree.structure(tree, is_gap)
        return own == jax.tree.structure(moves)

    def array(moved: jax.Array, new: Any, old: Any) -> Any:
        fits = not is_gap(new) and jnp.shape(new) == moved.shape
        return jnp.where(moved, new, old) if fits else new

    def chosen(new: PyTree, old: PyTree) -> PyTree:
        return jax.tree.map(array, moves, new, old) if is_like(new) else new

    return jax.tree.map(chosen, new, old, is_leaf=is_like)
