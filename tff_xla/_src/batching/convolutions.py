"""Convolutions whose kernel differs by client."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import jaxprs

_FEW_CHANNELS = 8  # A smaller group does not fill a tensor core.
_MOST_SHIFTS = 49


def of_one_client(eqn: core.JaxprEqn, args: Sequence[jax.Array]) -> list[jax.Array]:
    """`vmap` makes a grouped convolution of one, but a batched product of patches."""
    params, (x, kernel) = eqn.params, args
    (batch, feature, *space), (out, into, *window), spec = params["dimension_numbers"]
    shape = eqn.outvars[0].aval.shape
    taps, positions = [kernel.shape[i] for i in window], [shape[i] for i in spec[2:]]
    of_kernel = math.prod(taps) > math.prod(positions)
    shifts, sizes = (positions, taps) if of_kernel else (taps, positions)
    if (
        params["feature_group_count"] * params["batch_group_count"] > 1
        or not (x.size and kernel.size and math.prod(shape))
        or math.prod(shifts) > _MOST_SHIFTS
        or x.shape[batch if of_kernel else feature] >= _FEW_CHANNELS
    ):
        return jaxprs.bind(eqn, args)
    # In a kernel's gradient, the features are the examples, and the batch the channels.
    x = x.transpose((feature, *space, batch) if of_kernel else (batch, *space, feature))
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((low, high, d - 1) for (low, high), d in pairs), (0, 0, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), config)
    steps = params["rhs_dilation"], params["window_strides"]
    step, stride = reversed(steps) if of_kernel else steps
    views = []
    for shift in np.ndindex(*shifts):
        start = np.multiply(shift, step)
        stop = start + (np.array(sizes) - 1) * stride + 1
        views.append(
            lax.slice(
                x,
                [0, *start.tolist(), 0],
                [len(x), *stop.tolist(), x.shape[-1]],
                [1, *stride, 1],
            )
        )
    patches = jnp.concatenate(views, -1)
    patches = patches.reshape(-1, patches.shape[-1])
    kernel = kernel.transpose(
        (into, *window, out) if of_kernel else (*window, into, out)
    )
    product = lax.dot_general(
        patches,
        kernel.reshape(-1, kernel.shape[-1]),
        (((0 if of_kernel else 1,), (0,)), ((), ())),
        params["precision"],
        params["preferred_element_type"],
    )
    if of_kernel:
        result, axes = (
            product.reshape(*positions, x.shape[-1], -1),
            [*spec[2:], spec[0], spec[1]],
        )
    else:
        result, axes = (
            product.reshape(len(x), *positions, -1),
            [spec[0], *spec[2:], spec[1]],
        )
    return [jnp.moveaxis(result, range(result.ndim), axes)]
