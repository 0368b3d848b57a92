"""Weights that a layer writes in each call, as NNX's `SpectralNorm` does."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

from tff_xla.learning._federated import PyTree
from tff_xla.learning._models.model import Model, Weights, sample_batch

Path = jax.tree_util.KeyPath


def paths(call: Callable[..., PyTree], weights: PyTree, *rest: PyTree) -> set[Path]:
    """Tells which arrays `call(weights, *rest)` does not return as it got them."""
    origins = _origins(jax.make_jaxpr(call)(weights, *rest).jaxpr)
    leaves = jax.tree.leaves_with_path(weights)
    return {path for i, (path, _) in enumerate(leaves) if origins[i] != i}


def _origins(jaxpr: core.Jaxpr) -> list[int | None]:
    """Returns, for each result, the number of the argument that it is, if any.

    A transformation such as `nnx.scan` or `nnx.vmap` returns all the weights of its
    layers, written or not, and may move an axis there and back.
    """
    known: dict[int, int | None] = {id(x): i for i, x in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(eqn.params))
        places: list[int | None] = [0] if eqn.primitive.name == "transpose" else []
        if len(inner) == 1 and len(inner[0].invars) == len(eqn.invars):
            places = _origins(inner[0])
        for result, place in zip(eqn.outvars, places, strict=False):
            if place is not None:
                known[id(result)] = known.get(id(eqn.invars[place]))
    return [known.get(id(x)) for x in jaxpr.outvars]


def without_data(model: Model, params: PyTree, state: PyTree, user: str) -> PyTree:
    """Returns the parameters as a call leaves them, for a `user` that has no batch."""
    if not model._writes_params:
        return params

    def written(frozen: PyTree, batch: PyTree, key: jax.Array) -> PyTree:
        _, (_, new) = model._forward(Weights(params, state, frozen), batch, key, True)
        return new.params

    frozen, batch = jax.tree.map(
        lambda x: jnp.zeros((1, *x.shape), x.dtype),
        (model.frozen, sample_batch(model._batch)),
    )
    keys = jax.random.split(jax.random.key(0), 1)
    try:  # With `out_axes=None`, `vmap` refuses a result that its arguments reach.
        return jax.vmap(written, out_axes=None)(frozen, batch, keys)
    except ValueError as error:
        raise ValueError(
            "The module writes a parameter with values from the batch, a key or a "
            f"frozen weight, which {user} cannot keep. Use `fed_avg` with a plain "
            "optimizer."
        ) from error
