"""Draws only rounds of gradient descent, on the path that calls the CPU kernels."""

from hypothesis import strategies as st

from tests.search.jax_programs import IMPORTS, training
from tests.search.jax_programs.writing import Choices
from tests.search.programs import Program, settings


@st.composite
def programs(draw):
    fixed = {"kernels": "everywhere", "accelerator": False, "chunk_size": 1}
    chosen = draw(settings(**{name: st.just(value) for name, value in fixed.items()}))
    return Program(f"{IMPORTS}\n{training.source(Choices(draw), chosen)}", chosen)
