"""Calls a local computation so that JAX can differentiate it.

Padded code masks what lies outside its arrays, and the derivative of a masked NaN is
still NaN. So the derivative is taken of the code as the user wrote it, and is padded
afterwards.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import Array, Jaxpr, PyTree
from tff_xla._src.compiler.lowering.program_primitive import (
    Body,
    Defined,
    Home,
    floating,
)
from tff_xla._src.frontends.jax import environment
from tff_xla._src.passes import effects, padding, repairs
from tff_xla._src.passes.effects import State
from tff_xla._src.passes.padding import arrays
from tff_xla._src.values.sequences import pytrees


def call(
    name: str, pure: Body, body: Body, rule: jaxprs.Rule, state: State, inputs: PyTree
) -> PyTree:
    """Returns `pure(state, inputs)`, with the derivatives of `body`.

    `body` is the user's code, and `pure` is that code padded and without effects.
    """
    tree: Any
    flat, tree = jax.tree.flatten((state, list(inputs)))

    def value(*args: Array) -> PyTree:
        return pure(*tree.unflatten(args))

    def smooth(contents: PyTree, *args: Array) -> dict[int, Array]:
        """Crops the arguments like `contents`, and pads the results with zeros."""
        state, inputs = tree.unflatten(args)
        opened = [
            lax.slice(x.data, [0] * like.ndim, like.shape)
            if padding.is_padded(x)
            else x
            for x, like in zip(inputs, contents, strict=True)
        ]

        def floats() -> list[Array]:
            results = jax.tree.leaves((state, body(*opened)))
            results = [x for x in results if hasattr(x, "dtype")]
            return [results[i] for i in floating(results)]

        # As in `value`, the code sees plain tracers, so it closes over the same ones.
        with jax.enable_x64(True):
            traced, consts = jaxprs.trace(floats)
        avals = primal.trace(args)[0].out_avals
        pairs = zip(floating(avals), traced(consts), strict=True)
        return {i: arrays.fit(x, avals[i].shape) for i, x in pairs}

    def finish(derivative: Body, *args: Array) -> PyTree:
        state, inputs = tree.unflatten(args[: tree.num_leaves])

        def inside(*contents: PyTree) -> PyTree:
            # A user's custom rule is traced only now, and expects their default dtypes.
            with environment.user_code(_has_doubles(primal.trace(args)[0])):
                return derivative(contents, *args)

        with _differentiating(name):
            fn, draws = effects.find_draws(lambda: pytrees.expand(inside, inputs))
            if draws:  # It would draw other numbers than the call itself did.
                raise errors.NotCompilableError(
                    "its derivative depends on unseeded random numbers. Draw them "
                    "from a seed or a key that it takes as an argument"
                )
            unused = effects.Failures()  # The call itself reports the checks that fail.
            return effects.discharge(fn, state, unused, repairs.repaired)[1]

    primal: Defined = Defined(value, smooth, finish, Home(), rule)
    return primal(*flat)


def _has_doubles(jaxpr: Jaxpr) -> bool:
    """Tells whether the code computes in 64-bit floats; a loop only carries them."""
    avals: Any = (
        var.aval
        for eqn in jaxprs.walk(jaxpr)
        if not list(core.jaxprs_in_params(eqn.params))
        for var in (*eqn.invars, *eqn.outvars)
    )
    doubles = np.float64, np.complex128
    return any(aval.dtype in doubles and not aval.weak_type for aval in avals)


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
