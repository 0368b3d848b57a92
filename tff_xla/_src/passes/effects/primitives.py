"""The primitives that stand for an effect until it is discharged."""

import functools
import os
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_xla._src.base import compat, errors, jaxprs
from tff_xla._src.base.types import Array, ArrayLike, Arrays, Jaxpr, PyTree


def check(ok: ArrayLike, message: str) -> None:
    """Makes the call raise `CheckError(message)` unless all of `ok` is true.

    Only code that really runs counts: not padding, nor a branch that is not taken.
    """
    if isinstance(ok, jax.core.Tracer):
        check_p.bind(jnp.all(ok), message=message)
    elif not np.all(ok):
        check_p.bind(np.False_, message=message)


def fresh_bits() -> jax.Array:
    """Returns a uint32[4] that differs between clients, steps and calls."""
    return fresh_bits_p.bind()


def now() -> jax.Array:
    """Returns the Unix time as a float64; no two readings of a client are equal."""
    return now_p.bind()


def has_effects(jaxpr: Jaxpr) -> bool:
    """Tells whether `jaxpr` holds one of these primitives, at any depth."""
    return any(eqn.primitive in PRIMITIVES for eqn in jaxprs.walk(jaxpr))


def find_draws(
    fn: Callable[[], PyTree], *, seeded: bool = False
) -> tuple[Callable[[], PyTree], bool]:
    """Returns `fn` traced, and whether its result needs fresh bits or the clock.

    With `seeded`, a seeded generator that advances from call to call also counts.
    """
    sources = {fresh_bits_p, now_p, *[turn_p] * seeded}

    def draws(jaxpr: Jaxpr) -> bool:
        return any(eqn.primitive in sources for eqn in jaxprs.walk(jaxpr))

    traced, consts = jaxprs.trace(fn)
    # Keras draws initial weights, only to overwrite them.
    needed = draws(traced.jaxpr) and draws(traced.pruned().jaxpr)
    return functools.partial(traced, consts), needed


def _raise_unless(ok: ArrayLike, *, message: str) -> Arrays:
    if not ok:
        raise errors.CheckError(message)
    return []


def _check_all(
    args: Sequence[Array], _: object, *, message: str
) -> tuple[Arrays, Arrays]:
    check(args[0], message)
    return [], []


check_p: core.Primitive = compat.define_primitive(
    "tff_xla_check",
    lambda ok, *, message: [],
    multiple_results=True,
    impl=_raise_unless,
    jvp=lambda args, _, **params: (check_p.bind(*args, **params), []),
    batch=_check_all,
)
fresh_bits_p = compat.define_primitive(
    "tff_xla_fresh_bits",
    lambda: jax.core.ShapedArray((4,), np.uint32),
    impl=lambda: jnp.asarray(np.frombuffer(os.urandom(16), np.uint32)),
)
now_p = compat.define_primitive(
    "tff_xla_now",
    lambda: jax.core.ShapedArray((), np.float64),
    impl=lambda: jnp.asarray(time.time(), np.float64),
)
turn_p = compat.define_primitive(  # See `turns`.
    "tff_xla_turn", lambda *, step: jax.core.ShapedArray((3,), np.uint32)
)
PRIMITIVES = frozenset({check_p, fresh_bits_p, now_p, turn_p})
