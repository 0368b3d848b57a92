"""Draws only rounds of gradient descent, on the path that calls the CPU kernels."""

from hypothesis import strategies as st

from tests.search.jax_programs import IMPORTS, tables, training
from tests.search.jax_programs.writing import Choices
from tests.search.programs import Program, settings


@st.composite
def programs(draw):
    fixed = {"kernels": "everywhere", "accelerator": False, "chunk_size": 1}
    chosen = draw(settings(**{name: st.just(value) for name, value in fixed.items()}))
    choices = Choices(draw)
    family = tables if choices.chance(20) else training
    return Program(f"{IMPORTS}\n{family.source(choices, chosen)}", chosen)
