"""Draws federated programs around JAX leaves.

`rounds` puts intrinsics around leaves made of `statements` and `expressions`.
`training` writes rounds of gradient descent. `eager` is what their oracles run on.
"""

from hypothesis import strategies as st

from tests.search.jax_programs import rounds, training
from tests.search.jax_programs.writing import Choices
from tests.search.programs import Program, settings

IMPORTS = """\
import math

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tff_xla
from tests.search.jax_programs import eager
"""


@st.composite
def programs(draw):
    choices, chosen = Choices(draw), draw(settings())
    family = training if choices.chance(12) else rounds  # Training costs the most.
    return Program(f"{IMPORTS}\n{family.source(choices, chosen)}", chosen)
