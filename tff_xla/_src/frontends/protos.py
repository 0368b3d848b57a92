"""Between leaves and their protos."""

import copy
import weakref
from typing import Any

from tff_xla._src import local_computation, tensorflow
from tff_xla._src.frontends import hlo
from tff_xla._src.local_computation import Leaf

_protos = weakref.WeakKeyDictionary[Leaf, Any]()


def from_proto(proto: Any) -> Leaf:
    """Returns the leaf of a `Computation` that is `tensorflow` or `xla`."""
    if proto.HasField("tensorflow"):
        return tensorflow.from_proto(proto)
    return (
        local_computation.find(proto)
        if local_computation.holds_key(proto)
        else hlo.from_proto(proto)
    )


def from_proto_for_writing(proto: Any) -> Leaf:
    """Like `from_proto`, and keeps the proto for `to_proto` while the leaf lives."""
    leaf = from_proto(proto)
    if leaf not in _protos:  # A copy, since a part keeps its whole message alive.
        _protos[leaf] = copy.deepcopy(proto)
    return leaf


def to_proto(leaf: Leaf) -> Any:
    """Returns the proto that the leaf was read from, or else one that refers to it."""
    if leaf not in _protos:
        _protos[leaf] = local_computation.register(leaf).to_proto()
    return _protos[leaf]
