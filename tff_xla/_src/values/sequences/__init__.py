"""Sequences, as local computations see them.

Read `base` first: its `Sequence` has the methods that users call. Compiled code gets an
`Indexed`, which is a length and a function from an index to an element, and stepwise
code gets a `Listed`. `loops` is the loop behind `reduce`, `columns` packs the elements
of many sequences into one buffer, and `pytrees` lets a sequence pass through `jit` and
JAX's loops. `sums` keeps long sums from drifting.
"""

from tff_xla._src.values.sequences.base import FlatValue, Sequence
from tff_xla._src.values.sequences.indexed import LEAST_CAPACITY, Indexed
from tff_xla._src.values.sequences.listed import Listed
from tff_xla._src.values.sequences.loops import fold
from tff_xla._src.values.sequences.pytrees import (
    LazySequence,
    StackedSequence,
    close,
    tabulate,
)
from tff_xla._src.values.sequences.sums import two_sum
