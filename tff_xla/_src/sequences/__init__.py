"""Sequences as leaves see them: on the device when compiled, as lists stepwise."""

from tff_xla._src.sequences.base import FlatValue, Sequence
from tff_xla._src.sequences.indexed import Indexed
from tff_xla._src.sequences.listed import Listed
from tff_xla._src.sequences.loops import fold
from tff_xla._src.sequences.pytrees import (
    LazySequence,
    StackedSequence,
    close,
    tabulate,
)
