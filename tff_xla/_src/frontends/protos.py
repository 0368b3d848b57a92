"""Converts between local computations and their protos."""

import copy
import weakref

from federated_language.proto import computation_pb2

from tff_xla._src.frontends import hlo, registry, tensorflow
from tff_xla._src.frontends.local_computation import LocalComputation

_protos = weakref.WeakKeyDictionary[LocalComputation, computation_pb2.Computation]()


def from_proto(proto: computation_pb2.Computation) -> LocalComputation:
    """Returns the local computation of a proto that is `tensorflow` or `xla`."""
    if proto.HasField("tensorflow"):
        return tensorflow.from_proto(proto)
    if registry.holds_key(proto):
        return registry.find(proto)
    return hlo.from_proto(proto)


def from_proto_for_writing(proto: computation_pb2.Computation) -> LocalComputation:
    """Like `from_proto`, and keeps the proto for `to_proto` while the result lives."""
    local_comp = from_proto(proto)
    if local_comp not in _protos:  # Copied: a submessage keeps its parent alive.
        _protos[local_comp] = copy.deepcopy(proto)
    return local_comp


def to_proto(local_comp: LocalComputation) -> computation_pb2.Computation:
    """Returns the proto that it was read from, or else one that refers to it."""
    if local_comp not in _protos:
        _protos[local_comp] = registry.proto_of(registry.register(local_comp))
    return _protos[local_comp]
