"""Draws only programs that take an accelerator's path, half of them for training."""

from hypothesis import strategies as st

from tests.search.jax_programs import IMPORTS, rounds, training
from tests.search.jax_programs.writing import Choices
from tests.search.programs import Program, settings

_SETTINGS = settings(
    accelerator=st.just(True),
    # Some forms need a chunk of many clients, and code that counts as heavy.
    devices=st.sampled_from([1, 1, 1, 2, 8]),
    kernels=st.sampled_from(["everywhere", "everywhere", "everywhere", "default"]),
    chunk_size=st.sampled_from([None, None, None, 3]),
    feed=st.sampled_from(["population", "population", "lists", "to_jax"]),
)


@st.composite
def programs(draw):
    choices, chosen = Choices(draw), draw(_SETTINGS)
    family = training if choices.chance(50) else rounds
    return Program(f"{IMPORTS}\n{family.source(choices, chosen)}", chosen)
