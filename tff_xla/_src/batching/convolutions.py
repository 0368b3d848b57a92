"""Convolutions whose kernel differs by client, as batched products.

`vmap` would make a grouped convolution of each, for which cuDNN starts kernels group
by group.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import jaxprs

_MOST_SHIFTS = 49


def of_one_client(eqn: core.JaxprEqn, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluates a convolution, in a form that is fast under `vmap`."""
    if not _is_rewritten(eqn):
        return jaxprs.bind(eqn, args)
    (x, kernel), params = args, eqn.params
    (batch, feature, *space), (out, into, *window), type_spec = params[
        "dimension_numbers"
    ]
    taps, positions = _extents(eqn)
    strides, dilations = params["window_strides"], params["rhs_dilation"]
    if math.prod(taps) > math.prod(positions):
        # In a kernel's gradient the features are the examples, the batch the channels.
        x = _padded(x.transpose(feature, *space, batch), params)
        patches = jnp.concatenate(_views(x, positions, strides, taps, dilations), -1)
        axes = list(range(x.ndim - 1))
        result = _dot(patches, kernel.transpose(into, *window, out), axes, axes, params)
        result = result.reshape(*positions, x.shape[-1], -1)
        return [
            jnp.moveaxis(result, range(result.ndim), [*type_spec[2:], *type_spec[:2]])
        ]
    x = x.transpose(batch, *space, feature)
    if x.shape[-1] > kernel.shape[out] and set(strides) == {1}:
        result = _product_first(x, kernel.transpose(into, *window, out), eqn)
    else:
        views = _views(_padded(x, params), taps, dilations, positions, strides)
        matrix = kernel.transpose(*window, into, out).reshape(-1, kernel.shape[out])
        result = _dot(jnp.concatenate(views, -1), matrix, [x.ndim - 1], [0], params)
    return [
        jnp.moveaxis(
            result, range(result.ndim), [type_spec[0], *type_spec[2:], type_spec[1]]
        )
    ]


def scratch_bytes(eqn: core.JaxprEqn) -> int:
    """Bounds the memory that the patches of an equation take."""
    if eqn.primitive.name != "conv_general_dilated" or not _is_rewritten(eqn):
        return 0
    x: Any = eqn.invars[0].aval
    return min(map(math.prod, _extents(eqn))) * x.size * x.dtype.itemsize


def _extents(eqn: core.JaxprEqn) -> tuple[list[int], list[int]]:
    """Returns the spatial sizes of the kernel, and those of the result."""
    avals: Any = eqn.invars[1].aval, eqn.outvars[0].aval
    pairs = zip(avals, eqn.params["dimension_numbers"][1:], strict=True)
    taps, positions = ([aval.shape[i] for i in axes[2:]] for aval, axes in pairs)
    return taps, positions


def _is_rewritten(eqn: core.JaxprEqn) -> bool:
    avals: Any = (var.aval for var in (*eqn.invars, *eqn.outvars))
    return (
        eqn.params["feature_group_count"] * eqn.params["batch_group_count"] == 1
        and all(aval.size for aval in avals)
        and min(map(math.prod, _extents(eqn))) <= _MOST_SHIFTS
    )


def _product_first(x: jax.Array, kernel: jax.Array, eqn: core.JaxprEqn) -> jax.Array:
    """Shifts the products, which are smaller than patches if the channels shrink."""
    params, (taps, positions) = eqn.params, _extents(eqn)
    dtype = params["preferred_element_type"] or x.dtype
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    wide = {"preferred_element_type": np.float32 if narrow else dtype}
    matrix = kernel.reshape(len(kernel), -1)
    products = _dot(x, matrix, [x.ndim - 1], [0], params | wide)
    total = None
    for shift, part in zip(
        np.ndindex(*taps), jnp.split(products, math.prod(taps), -1), strict=True
    ):
        start = np.multiply(shift, params["rhs_dilation"])
        term = _view(_padded(part, params), start, positions, params["window_strides"])
        total = term if total is None else total + term
    return jnp.asarray(total, dtype)


def _padded(x: jax.Array, params: Any) -> jax.Array:
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((low, high, d - 1) for (low, high), d in pairs), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def _views(
    x: jax.Array, shifts: list[int], step: Any, sizes: list[int], stride: Any
) -> list[jax.Array]:
    starts = (np.multiply(shift, step) for shift in np.ndindex(*shifts))
    return [_view(x, start, sizes, stride) for start in starts]


def _view(x: jax.Array, start: np.ndarray, sizes: list[int], stride: Any) -> jax.Array:
    stop = start + (np.array(sizes, int) - 1) * stride + 1
    limits = [len(x), *stop.tolist(), x.shape[-1]]
    return lax.slice(x, [0, *start.tolist(), 0], limits, [1, *stride, 1])


def _dot(a: Any, b: Any, of_a: list[int], of_b: list[int], params: Any) -> jax.Array:
    return lax.dot_general(
        a,
        b,
        ((of_a, of_b), ((), ())),
        params["precision"],
        params["preferred_element_type"],
    )
