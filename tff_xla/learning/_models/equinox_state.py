"""Runs a loss that has an `equinox.nn.State`.

That refuses a new value unless JAX gives it the very type of the old. On a mesh, a
constant's type lacks the mesh, and a value that has been through a round is not weak.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.extend


def has_state(tree: Any) -> bool:
    """Tells whether a pytree holds such a state."""
    if (equinox := sys.modules.get("equinox")) is None:
        return False

    def is_state(node: Any) -> bool:
        return isinstance(node, equinox.nn.State)

    return any(map(is_state, jax.tree.leaves(tree, is_state)))


def call(fn: Callable[..., Any], state: Any, first: Any, *args: Any) -> Any:
    """Returns `fn(state, *args)`, traced with no mesh and with the types of `first`."""

    def plain(value: Any, like: Any) -> jax.ShapeDtypeStruct:
        weak = jax.typeof(like).weak_type
        return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=weak)

    specs = jax.tree.map(plain, (state, *args), (first, *args))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*specs)
    flat = jax.extend.core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves((state, *args)))
    return jax.tree.unflatten(jax.tree.structure(result), flat)
