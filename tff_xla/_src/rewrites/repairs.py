"""Avoids a fault of XLA's, in every leaf.

On a CPU, JAX 0.10 gives garbage for a convolution with negative padding. The gradient
of one with wide padding is such a convolution.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import jaxprs
from tff_xla._src.rewrites import table

_CONVOLUTION = "conv_general_dilated"


def repaired(eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    """Evaluates an equation. It is a rule for `jaxprs.interpret`."""
    nested = (e for j in core.jaxprs_in_params(eqn.params) for e in jaxprs.walk(j))
    if not (_is_at_risk(eqn) or any(map(_is_at_risk, nested))):
        return jaxprs.bind(eqn, args)
    return table.evaluate(eqn, args, {_CONVOLUTION: _cropped_first})


def _is_at_risk(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == _CONVOLUTION and _crops(eqn.params)


def _crops(params: Any) -> bool:
    return bool(np.min(params["padding"], initial=0) < 0)


def _cropped_first(x: Any, kernel: Any, **params: Any) -> Any:
    config, space = [(0, 0, 0)] * x.ndim, params["dimension_numbers"].lhs_spec[2:]
    for axis, (low, high), step in zip(
        space, params["padding"], params["lhs_dilation"], strict=True
    ):
        if (x.shape[axis] - 1) * step + low + high < 0:  # Nothing is left.
            return None
        config[axis] = low, high, step - 1
    if not _crops(params):
        return None
    # Without the barrier, XLA may fold the padding into the convolution again.
    x = lax.optimization_barrier(lax.pad(x, jnp.zeros((), x.dtype), config))
    plain = {"padding": ((0, 0),) * len(space), "lhs_dilation": (1,) * len(space)}
    return lax.conv_general_dilated_p.bind(x, kernel, **params | plain)
