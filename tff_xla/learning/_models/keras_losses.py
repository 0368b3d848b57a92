"""Applies a `keras.losses.Loss` to a batch as `keras.Model.fit` does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tff_xla.learning._federated import PyTree


def of_batches(loss: Any, model: Any) -> Callable[..., Any]:
    """Returns a function of the network and a batch `(x, y)` or `(x, y, weights)`."""
    names = getattr(model, "output_names", None)

    def batch_loss(net: Callable[..., PyTree], batch: PyTree) -> Any:
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise TypeError(
                "A `keras.losses.Loss` needs examples `(x, y)` or `(x, y, weight)`, "
                f"but these are {jax.tree.structure(batch)}. For others, pass a "
                "function `loss(model, batch)`."
            )
        x, y, weights = (*batch, None)[:3]
        outputs = net(x)
        flat = jax.tree.leaves(outputs)
        targets: list[Any] = [y]  # A loss of one's own may take several arrays.
        if len(flat) > 1 or len(jax.tree.leaves(y)) == 1:
            targets = _by_output(y, outputs, names, "targets")
        if len(jax.tree.leaves(weights)) > 1 or isinstance(weights, dict):
            weights = _by_output(weights, outputs, names, "sample weights")
        else:
            weights = (jax.tree.leaves(weights) or [None]) * len(flat)
        each = [_unreduced(loss, *x) for x in zip(targets, flat, weights, strict=True)]
        if len({x.shape for x in each}) == 1:
            return sum(each)
        return sum(x.mean() for x in each)

    return batch_loss


def _by_output(
    given: PyTree, outputs: PyTree, names: list[str] | None, what: str
) -> list[jax.Array]:
    """Returns one array for each output, in the order of the outputs' leaves."""
    count, ordered = len(jax.tree.leaves(outputs)), given
    if isinstance(given, dict) and isinstance(outputs, dict):
        ordered = given if given.keys() == outputs.keys() else None
    elif isinstance(given, dict):
        ordered = [given[x] for x in names] if names and {*given} == {*names} else None
    elif isinstance(outputs, dict) and count > 1:
        ordered = None
    if len(leaves := jax.tree.leaves(ordered)) != count:
        raise ValueError(
            f"The {what} are {jax.tree.structure(given)}, but the model's outputs are "
            f"{jax.tree.structure(outputs)}, named {names}. Give one array for each "
            "output, or pass a function `loss(model, batch)`."
        )
    return leaves


def _unreduced(
    loss: Any, y: jax.Array, output: jax.Array, weights: jax.Array | None
) -> jax.Array:
    """Returns the loss of each example, or with a mask the ratio of two sums.

    Keras reduces these in a way that hides the sums, which exact metrics need. A
    `Masked` would not do: it weights a client by its tokens, and not by its examples.
    """
    # Keras has no public way to read the mask of an array.
    from keras.src.backend.common.masking import get_keras_mask

    if loss.reduction not in ("sum_over_batch_size", "mean"):
        return loss(y, output, weights)
    masks = [get_keras_mask(output)]

    def call(y: jax.Array, output: jax.Array) -> jax.Array:
        values = loss.call(y, output)
        masks.append(get_keras_mask(values))  # Such as that of `ignore_class`.
        return values

    each = object.__new__(type(loss))  # `copy.copy` needs a loss that Keras can save.
    vars(each).update(vars(loss))
    each.reduction, each.call = None, call
    values = each(y, output, weights)
    masks = [mask for mask in masks if mask is not None]
    if not masks:
        return values
    if any(mask.shape != values.shape for mask in masks):
        return loss(y, output, weights)
    return values.sum() / jnp.maximum((masks[0] & masks[-1]).sum(), 1)
