"""Which operations are large enough for our CPU kernels.

XLA compiles a whole loop of smaller ones into one kernel, unless the loop calls ours.
"""

from collections.abc import Sequence

import numpy as np
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Aval

FEWEST_MULTIPLICATIONS = 2**15
FEWEST_ELEMENTS = 2**10
FEWEST_FUSED = 2**14  # In the largest elementwise result of a step.
FEWEST_ALL_FUSED = 2**18  # The same, for loops that neither reduce nor update a state.
HUGE_PAGE_ELEMENTS = 2**24  # In all the results of a client's equations.
HUGE_PAGE_STORED = 2**20  # In one array with a row for each client of a device.


def takes(avals: Sequence[Aval], multiplications: int) -> bool:
    """Tells whether a product of such operands and results is one for the kernels."""
    floats = all(aval.dtype == np.float32 for aval in avals)
    return floats and multiplications >= FEWEST_MULTIPLICATIONS


def is_large(eqn: core.JaxprEqn) -> bool:
    """Tells the same of an equation that is no product."""
    avals = jaxprs.avals([*eqn.invars, *eqn.outvars])
    floats = all(aval.dtype == np.float32 and aval.size for aval in avals)
    return floats and max(aval.size for aval in avals) >= FEWEST_ELEMENTS
