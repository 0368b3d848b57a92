"""`Weights`, the three kinds of array that a model has."""

from typing import NamedTuple

from tff_xla.learning._federated import PyTree


class Weights(NamedTuple):
    """All that a loss reads."""

    params: PyTree
    state: PyTree
    frozen: PyTree
