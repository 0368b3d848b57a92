"""Runs a loss that has an `equinox.nn.State`.

Such a state refuses a new value unless JAX gives it exactly the type of the old one.
Two things would break that here: on a mesh, the type of a constant lacks the mesh; and
a value that has been through a round is no longer weakly typed.
"""

import sys
from collections.abc import Callable

import jax
import jax.extend

from tff_xla.learning._federated import PyTree, T, holds


def has_state(tree: PyTree) -> bool:
    """Tells whether a pytree holds such a state, without importing Equinox."""
    equinox = sys.modules.get("equinox")
    return equinox is not None and holds(tree, equinox.nn.State)


def call(fn: Callable[..., T], state: PyTree, first: PyTree, *args: PyTree) -> T:
    """Returns `fn(state, *args)`, traced with no mesh and with the types of `first`."""

    def plain(value: jax.Array, like: jax.Array) -> jax.ShapeDtypeStruct:
        weak = jax.typeof(like).weak_type
        return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=weak)

    avals = jax.tree.map(plain, (state, *args), (first, *args))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*avals)
    flat = jax.extend.core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves((state, *args)))
    return jax.tree.unflatten(jax.tree.structure(result), flat)
