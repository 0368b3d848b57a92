"""Lets a `Computation` proto refer to a leaf that is a Python function.

`fl` copies a leaf's proto into its callers and keeps no reference to the leaf. So
the proto holds a key, and the registry holds the leaf for the life of the process.
"""

import uuid
from typing import Any

import federated_language as fl
from federated_language.proto import computation_pb2

from tff_xla._src.leaves.leaf import Leaf

_TYPE_URL = "tff_xla/leaf-key"
_leaves: dict[bytes, Leaf] = {}


class ForeignLeafError(LookupError):
    """The key is not of this process."""


def register(leaf: Leaf) -> fl.framework.ConcreteComputation:
    """Returns a computation that stands for `leaf`."""
    key = uuid.uuid4().bytes
    _leaves[key] = leaf
    proto = computation_pb2.Computation(type=leaf.signature.to_proto())
    proto.xla.hlo_module.type_url = _TYPE_URL
    proto.xla.hlo_module.value = key
    return fl.framework.ConcreteComputation(
        computation_proto=proto,
        context_stack=fl.framework.get_context_stack(),
        annotated_type=leaf.signature,
    )


def holds_key(proto: Any) -> bool:
    """Tells whether `register` made this proto."""
    return proto.xla.hlo_module.type_url == _TYPE_URL


def find(proto: Any) -> Leaf:
    """Returns the leaf that `proto` stands for."""
    if (leaf := _leaves.get(proto.xla.hlo_module.value)) is None:
        raise ForeignLeafError(
            "This computation refers to a `tff_xla.computation` of another process. "
            "Such a leaf is a Python function and is not serialised with the "
            "computation: run the code that defines the computation in this process."
        )
    return leaf
