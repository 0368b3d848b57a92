"""Desugars each intrinsic into calls and aggregations. One file for each family."""

from tff_xla._src.compiler.intrinsics import (
    aggregation,
    arithmetic,
    placement,
    secure,
    sequence,
)
from tff_xla._src.compiler.intrinsics.registry import value
