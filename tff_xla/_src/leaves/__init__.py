"""Turns each kind of local code into a `Leaf`."""

from tff_xla._src.leaves.leaf import Leaf, require_moderate_constants
from tff_xla._src.leaves.loading import from_proto, from_proto_for_writing, to_proto
from tff_xla._src.leaves.registry import ForeignLeafError

__all__ = [
    "ForeignLeafError",
    "Leaf",
    "from_proto",
    "from_proto_for_writing",
    "require_moderate_constants",
    "to_proto",
]
