"""Avoids a fault of XLA's, in every local computation.

On a CPU, JAX 0.10 gives garbage for a convolution with negative padding. The gradient
of one with wide padding is such a convolution.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import jaxprs
from tff_xla._src.rewrites import table
from tff_xla._src.types import Arrays

_CONVOLUTION = "conv_general_dilated"


def repaired(eqn: core.JaxprEqn, args: Arrays) -> Sequence[jax.Array]:
    """Evaluates an equation. It is a rule for `jaxprs.interpret`."""
    eqns = eqn, *jaxprs.nested(eqn)
    if not any(e.primitive.name == _CONVOLUTION and _crops(e.params) for e in eqns):
        return jaxprs.bind(eqn, args)
    return table.evaluate(eqn, args, {_CONVOLUTION: _cropped_first})


def _crops(params: dict[str, Any]) -> bool:
    return bool(np.min(params["padding"], initial=0) < 0)


def _cropped_first(x: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    space = params["dimension_numbers"].lhs_spec[2:]
    each = zip(space, params["padding"], params["lhs_dilation"], strict=True)
    vanishes = any((x.shape[a] - 1) * step + sum(ends) < 0 for a, ends, step in each)
    if vanishes or not _crops(params):
        return None
    # Without the barrier, XLA may fold the padding into the convolution again.
    x = lax.optimization_barrier(jaxprs.bordered(x, params, space))
    plain = {"padding": ((0, 0),) * len(space), "lhs_dilation": (1,) * len(space)}
    return lax.conv_general_dilated_p.bind(x, kernel, **params | plain)
