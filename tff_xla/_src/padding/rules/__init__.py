"""The padding rules, one file for each family of primitives."""

from tff_xla._src.padding.rules import (
    control,
    elementwise,
    indexing,
    linalg,
    random,
    reductions,
    reshape,
    shapes,
    windows,
)
