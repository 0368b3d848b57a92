"""Copies a Keras model, with other values in its variables."""

import copy
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

import tff_xla
from tff_xla.learning._federated import PyTree

_REMEDY = (
    "Give its layers a `get_config` with all their settings, and share weights by "
    "calling one layer twice. Or assign `state.params` to the `trainable_variables` of "
    "your own model, and each of `state.model_state` to its place in the "
    "`non_trainable_variables`."
)


def shapes(tree: PyTree) -> PyTree:
    """Returns a pytree with shapes in place of its JAX arrays."""
    return jax.tree.map(
        lambda x: (
            jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x
        ),
        tree,
    )


def with_values(
    model: Any, values: Iterable[tuple[Any, Any]], calls: list[PyTree]
) -> Any:
    """Returns a copy of `model`, in which the twins of some variables have new values.

    Keras copies a model by rebuilding it from its config, and that may lack a setting.
    So the copy must compute the same for `calls`, the `shapes` of `(args, kwargs)`.
    """
    import keras

    layers = model._flatten_layers()  # Keras has no public list of nested layers.
    try:
        with keras.saving.custom_object_scope(_custom_objects(layers)):
            twin = copy.deepcopy(model)
        for old, new in zip(layers, twin._flatten_layers(), strict=True):
            new.trainable = old.trainable
        pairs = list(zip(model.variables, twin.variables, strict=True))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(f"Keras cannot copy the model. {_REMEDY}") from error
    given = {id(variable): value for variable, value in values}
    for old, new in pairs:
        new.trainable = old.trainable
        new.assign(given.get(id(old), old.value))
    if _fingerprint(twin, calls) != _fingerprint(model, calls):
        raise ValueError(f"Keras's copy of the model computes otherwise. {_REMEDY}")
    return twin


def _custom_objects(layers: list[Any]) -> dict[str, Any]:
    """Names the user's classes and functions, so that they need not be registered."""
    used = [x for layer in layers for x in (layer, *vars(layer).values())]
    named = [x if hasattr(x, "__name__") else type(x) for x in used if callable(x)]
    modules = {x: str(getattr(x, "__module__", "")) for x in named}
    return {x.__name__: x for x in named if not modules[x].startswith("keras.")}


def _fingerprint(model: Any, calls: list[PyTree]) -> object:
    import keras

    def zeros(x: Any) -> Any:
        return jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x

    def both_modes() -> PyTree:
        values = [(x, jnp.zeros_like(x.value)) for x in model.variables]
        with keras.StatelessScope(values):
            return [
                model(*args, **kwargs | {"training": x})
                for args, kwargs in jax.tree.map(zeros, calls)
                for x in (True, False)
            ]

    return tff_xla.fingerprint(tff_xla.computation(both_modes))
