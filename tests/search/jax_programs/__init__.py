"""Draws federated programs around JAX leaves.

`rounds` puts intrinsics around leaves made of `statements` and `expressions`.
`training` writes rounds of gradient descent, and `tables` such rounds on embedding
tables. `eager` is what their oracles run on.
"""

from hypothesis import strategies as st

from tests.search.jax_programs import rounds, tables, training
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
    family = rounds
    if choices.chance(15):  # Training costs the most.
        family = choices.weighted({training: 4, tables: 1})
    return Program(f"{IMPORTS}\n{family.source(choices, chosen)}", chosen)
