"""Replaces operations that XLA runs slowly inside a loop, most of all on a CPU."""

import functools

from tff_xla._src.rewrites import convolutions, dot_general, max_pool, scatters
from tff_xla._src.rewrites.repairs import repaired
from tff_xla._src.rewrites.table import evaluate

on_accelerator = functools.partial(evaluate, rules=max_pool.FOR_ACCELERATORS)
