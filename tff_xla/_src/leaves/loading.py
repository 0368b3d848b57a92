"""Between leaves and their protos."""

import copy
import weakref
from typing import Any

from tff_xla._src.leaves import hlo, registry, tensorflow
from tff_xla._src.leaves.leaf import Leaf

_protos = weakref.WeakKeyDictionary[Leaf, Any]()


def from_proto(proto: Any) -> Leaf:
    """Returns the leaf of a `Computation` that is `tensorflow` or `xla`."""
    if proto.HasField("tensorflow"):
        return tensorflow.from_proto(proto)
    return registry.find(proto) if registry.holds_key(proto) else hlo.from_proto(proto)


def from_proto_for_writing(proto: Any) -> Leaf:
    """Like `from_proto`, and keeps the proto for `to_proto` while the leaf lives."""
    leaf = from_proto(proto)
    if leaf not in _protos:  # A copy, since a part keeps its whole message alive.
        _protos[leaf] = copy.deepcopy(proto)
    return leaf


def to_proto(leaf: Leaf) -> Any:
    """Returns the proto that the leaf was read from, or else one that refers to it."""
    if leaf not in _protos:
        _protos[leaf] = registry.register(leaf).to_proto()
    return _protos[leaf]
