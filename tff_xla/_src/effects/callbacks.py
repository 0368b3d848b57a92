"""Makes JAX's callbacks behave in a program as they do under the user's own `jit`.

A device calls them on a thread of its own, where 64-bit types are off, or on the
caller's, where a call has turned them on. And only one device can order prints.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend import core

from tff_xla._src import errors, jaxprs

NAMES = frozenset({"debug_callback", "debug_print", "io_callback", "pure_callback"})


def calls_host(jaxpr: jaxprs.Jaxpr) -> bool:
    """Tells whether `jaxpr` holds a callback, at any depth."""
    return any(eqn.primitive.name in NAMES for eqn in jaxprs.walk(jaxpr))


def bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Applies a callback, with 64-bit values sent as 32-bit words both ways."""
    name, params = eqn.primitive.name, eqn.params
    inputs: list[Any] = [var.aval for var in eqn.invars]
    outputs: list[Any] = [var.aval for var in eqn.outvars]
    ordered = params.get("ordered") or "Ordered" in type(params.get("effect")).__name__
    debugs = name.startswith("debug")
    mesh = jax.sharding.get_abstract_mesh()
    if (ordered or not debugs) and mesh.manual_axes and mesh.auto_axes:
        raise errors.NotCompilableError(f"it has a `{name}`, on a mesh of several axes")
    if any(aval.dtype == np.complex128 for aval in [*inputs, *outputs]):
        raise errors.NotCompilableError(f"it has a `{name}` of complex128 values")
    if debugs and not ordered and not any(map(_is_wide, inputs)):
        return jaxprs.bind(eqn, args)

    def on_host(*sent: Any) -> list[Any]:
        with jax.enable_x64(True):
            values = list(map(_received, sent, inputs))
            if debugs:
                eqn.primitive.impl(*values, **params)
                return []
        results = params["callback"](*values)
        if len(results) != len(outputs):
            raise ValueError(f"Expected {len(outputs)} results, got {len(results)}.")
        return list(map(_returned, results, outputs))

    sent = list(map(_sent, args, inputs))
    shapes = list(map(_as_sent, outputs))
    if debugs and not ordered:
        jax.debug.callback(on_host, *sent)  # type: ignore[arg-type]
        return []
    sharding = params.get("sharding")
    if name == "pure_callback":
        results = jax.pure_callback(
            on_host, shapes, *sent, sharding=sharding, vmap_method=params["vmap_method"]
        )
    else:
        results = io_callback(
            on_host, shapes, *sent, sharding=sharding, ordered=bool(ordered)
        )
    pairs = zip(results, outputs, strict=True)
    return [_joined(x, aval) if _is_wide(aval) else x for x, aval in pairs]


def _is_wide(aval: Any) -> bool:
    return aval.dtype in (np.int64, np.uint64, np.float64)


def _as_sent(aval: Any) -> jax.ShapeDtypeStruct:
    if _is_wide(aval):
        return jax.ShapeDtypeStruct((*aval.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _sent(array: Any, aval: Any) -> Any:
    if _is_key(aval):  # An ordered callback takes no keys. JAX passes their bits too.
        return jax.random.key_data(array)
    return lax.bitcast_convert_type(array, np.uint32) if _is_wide(aval) else array


def _joined(words: Any, aval: Any) -> jax.Array:
    return lax.bitcast_convert_type(words, aval.dtype)


def _received(sent: Any, aval: Any) -> Any:
    if not _is_wide(aval):
        return sent
    return jax.device_put(np.array(sent, order="C").view(aval.dtype)[..., 0])


def _returned(result: Any, aval: Any) -> np.ndarray:
    array = np.asarray(result)
    if _is_wide(aval) and array.dtype.kind == aval.dtype.kind:
        return array.astype(aval.dtype)[..., None].view(np.uint32)
    with jax.enable_x64(False):  # NumPy and SciPy return float64 for float32.
        narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    return array.astype(narrowed) if narrowed == aval.dtype else array
