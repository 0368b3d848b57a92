"""Calls of leaves that JAX can differentiate: it does so first, and pads afterwards."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import effects, errors, jaxprs, padding, rewrites
from tff_xla._src.frontends.jax import environment
from tff_xla._src.lowering import program_primitive
from tff_xla._src.padding import arrays
from tff_xla._src.sequences import pytrees
from tff_xla._src.types import Jaxpr


def call(
    name: str,
    pure: Callable[..., Any],
    body: Callable[..., Any],
    rule: jaxprs.Rule,
    state: effects.State,
    inputs: Sequence[Any],
) -> Any:
    """Returns `pure(state, inputs)`, with the derivatives of `body`."""
    tree: Any
    flat, tree = jax.tree.flatten((state, list(inputs)))

    def value(*args: Any) -> Any:
        return pure(*tree.unflatten(args))

    def smooth(contents: Sequence[Any], *args: Any) -> dict[int, Any]:
        """Crops the arguments like `contents`, and pads the results with zeros."""
        state, inputs = tree.unflatten(args)
        opened = [
            lax.slice(x.data, [0] * like.ndim, like.shape)
            if padding.is_padded(x)
            else x
            for x, like in zip(inputs, contents, strict=True)
        ]

        def floats() -> list[Any]:
            results = jax.tree.leaves((state, body(*opened)))
            results = [x for x in results if hasattr(x, "dtype")]
            return [results[i] for i in program_primitive.floating(results)]

        # As in `value`, the leaf sees plain tracers, so it closes over the same ones.
        with jax.enable_x64(True):
            traced, consts = jaxprs.trace(floats)
        avals = primal.trace(args)[0].out_avals
        pairs = zip(program_primitive.floating(avals), traced(consts), strict=True)
        return {i: arrays.fit(x, avals[i].shape) for i, x in pairs}

    def finish(derivative: Callable[..., Any], *args: Any) -> Any:
        state, inputs = tree.unflatten(args[: tree.num_leaves])

        def inside(*contents: Any) -> Any:
            # A user's custom rule is traced only now, and expects their default dtypes.
            with environment.user_code(_has_doubles(primal.trace(args)[0])):
                return derivative(contents, *args)

        with _differentiating(name):
            fn, draws = effects.find_draws(lambda: pytrees.expand(inside, inputs))
            if draws:  # It would draw other numbers than the leaf itself did.
                raise errors.NotCompilableError(
                    "its derivative depends on unseeded random numbers. Draw them "
                    "from a seed or a key that it takes as an argument"
                )
            return effects.discharge(fn, state, effects.Failures(), rewrites.repaired)[
                1
            ]

    primal: program_primitive.Function = program_primitive.Defined(
        value, smooth, finish, program_primitive.Home(), rule
    )
    return primal(*flat)


def _has_doubles(jaxpr: Jaxpr) -> bool:
    """Tells whether the code computes in 64-bit floats; a loop only carries them."""
    avals: Any = (
        var.aval
        for eqn in jaxprs.walk(jaxpr)
        if not list(core.jaxprs_in_params(eqn.params))
        for var in (*eqn.invars, *eqn.outvars)
    )
    return any(
        a.dtype in (np.float64, np.complex128) and not a.weak_type for a in avals
    )


@contextlib.contextmanager
def _differentiating(name: str) -> Iterator[None]:
    try:
        yield
    except errors.NotCompilableError as error:
        raise NotImplementedError(
            f"{name} cannot be differentiated: {error}."
        ) from error
    except Exception as error:
        error.add_note(f"It was raised while {name} was differentiated.")
        raise
