"""Differentiates a model's loss on one batch, in the forms that optimizers need."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tff_xla.learning._algorithms import optimizers
from tff_xla.learning._federated import PyTree
from tff_xla.learning._metrics import Measures, Totals
from tff_xla.learning._models import loss_scaling
from tff_xla.learning._models.model import Model, Weights


def of_batch(
    model: Model,
    weights: Weights,
    batch: PyTree,
    key: jax.Array,
    measures: Measures | None = None,
) -> tuple[PyTree, jax.Array, Any, Weights]:
    """Returns the gradient, the loss, any `Totals`, and the new weights."""

    def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
        at = weights._replace(params=params)
        forward = functools.partial(model._forward, at, key=key, training=True)
        return measures.run(forward, batch) if measures else forward(batch)

    if model._scales_loss:
        (value, rest), grads = loss_scaling.value_and_grad(loss, weights.params)
    else:
        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(weights.params)
    grads = jax.tree.map(jnp.conj, grads)  # Complex weights descend along this.
    return grads, value, rest[0], rest[1]


def objective(
    model: Model,
    weights: Weights,
    batch: PyTree,
    key: jax.Array,
    value: jax.Array,
    grads: PyTree,
) -> optimizers.Objective:
    """Returns the loss on a batch, with the same dropout at any other weights."""

    def value_fn(params: PyTree) -> jax.Array:
        return model._forward(weights._replace(params=params), batch, key, True)[0]

    def grad_fn(params: PyTree, _: jax.Array) -> PyTree:
        return of_batch(model, weights._replace(params=params), batch, key)[0]

    return optimizers.Objective(value, grads, value_fn, grad_fn)


def of_examples(
    model: Model, weights: Weights, batch: PyTree, key: jax.Array, measures: Measures
) -> tuple[PyTree, Totals]:
    """Returns the gradient of each example, as a batch of one, and the metrics."""
    if jax.tree.leaves(weights.state):
        raise ValueError(
            "`client_optimizer` takes a gradient for each example, so the model "
            "can have no state. Use group norm or layer norm for batch norm."
        )

    def one(example: PyTree, place: jax.Array) -> tuple[PyTree, Totals]:
        alone = jax.tree.map(lambda x: x[None], example)
        own_key = jax.random.fold_in(key, place)
        grads, _, totals, _ = of_batch(model, weights, alone, own_key, measures)
        return grads, totals

    grads, totals = jax.vmap(one)(batch, jnp.arange(jax.tree.leaves(batch)[0].shape[0]))
    return grads, totals.unstacked()
