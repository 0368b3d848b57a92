"""Makes JAX's callbacks behave in a program as they do under the user's own `jit`.

A device calls them on a thread of its own, where 64-bit types are off, or on the
caller's, where a call has turned them on. And JAX orders them on one device only.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend import core

from tff_xla._src.base import compat, errors, jaxprs
from tff_xla._src.base.types import Array, Arrays, Aval, Jaxpr

NAMES = frozenset({"debug_callback", "debug_print", "io_callback", "pure_callback"})


def calls_host(jaxpr: Jaxpr) -> bool:
    """Tells whether `jaxpr` holds a callback, at any depth."""
    return any(eqn.primitive.name in NAMES for eqn in jaxprs.walk(jaxpr))


def bind(
    eqn: core.JaxprEqn, args: Sequence[jax.Array], token: Any
) -> tuple[Any, Arrays]:
    """Applies a callback. An ordered one waits for `token`, and passes it on."""
    name, params = eqn.primitive.name, eqn.params
    inputs, outputs = jaxprs.avals(eqn.invars), jaxprs.avals(eqn.outvars)
    ordered = compat.is_ordered(eqn)
    only_prints = name.startswith("debug") and not ordered
    mesh = jax.sharding.get_abstract_mesh()
    if not only_prints and mesh.manual_axes and mesh.auto_axes:
        raise errors.NotCompilableError(f"it has a `{name}`, on a mesh of several axes")
    if any(aval.dtype == np.complex128 for aval in [*inputs, *outputs]):
        raise errors.NotCompilableError(f"it has a `{name}` of complex128 values")
    if only_prints and not any(map(_is_wide, inputs)):
        return token, jaxprs.bind(eqn, args)
    run: Callable[..., Any] = functools.partial(_on_host, eqn)
    sent, shapes = list(map(_sent, args, inputs)), list(map(_as_sent, outputs))
    place: dict[str, Any] = {"sharding": params.get("sharding")}
    if only_prints:
        jax.debug.callback(run, sent)
        return token, []
    if name == "pure_callback":
        method = params["vmap_method"]
        results = jax.pure_callback(run, shapes, sent, vmap_method=method, **place)
    elif ordered:
        both = (jax.ShapeDtypeStruct((), token.dtype), shapes)
        token, results = io_callback(
            lambda t, x: (t, run(x)), both, token, sent, **place
        )
    else:
        results = io_callback(run, shapes, sent, **place)
    return token, list(map(_joined, results, outputs))


def _on_host(eqn: core.JaxprEqn, sent: Arrays) -> list[Array]:
    """64-bit values come and go as pairs of 32-bit words."""
    with jax.enable_x64(True):
        values = list(map(_received, sent, jaxprs.avals(eqn.invars)))
        if eqn.primitive.name.startswith("debug"):
            return list(compat.run_callback(eqn, values))
    results = compat.run_callback(eqn, values)
    if len(results) != len(eqn.outvars):
        raise ValueError(f"Expected {len(eqn.outvars)} results, got {len(results)}.")
    return list(map(_returned, results, jaxprs.avals(eqn.outvars)))


def _is_wide(aval: Aval) -> bool:
    return aval.dtype in (np.int64, np.uint64, np.float64)


def _as_sent(aval: Aval) -> jax.ShapeDtypeStruct:
    if _is_wide(aval):
        return jax.ShapeDtypeStruct((*aval.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _sent(array: jax.Array, aval: Aval) -> jax.Array:
    return lax.bitcast_convert_type(array, np.uint32) if _is_wide(aval) else array


def _joined(words: jax.Array, aval: Aval) -> jax.Array:
    return lax.bitcast_convert_type(words, aval.dtype) if _is_wide(aval) else words


def _received(sent: jax.Array, aval: Aval) -> jax.Array:
    if not _is_wide(aval):
        return sent
    return jax.device_put(np.array(sent, order="C").view(aval.dtype)[..., 0])


def _returned(result: object, aval: Aval) -> np.ndarray:
    array = np.asarray(result)
    if _is_wide(aval) and array.dtype.kind == aval.dtype.kind:
        return array.astype(aval.dtype)[..., None].view(np.uint32)
    with jax.enable_x64(False):  # NumPy and SciPy return float64 for float32.
        canonical = jax.dtypes.canonicalize_dtype(array.dtype)
    return array.astype(canonical) if canonical == aval.dtype else array
