"""Lets a proto refer to a Python function, and frees the function after its last use.

A JAX function cannot be serialised, so its proto holds a key into a table here. The
table is weak. An entry is kept alive by each of `fl`'s objects whose proto has its key.

`fl` copies a computation's proto into its callers, keeps no Python object, and has no
hook. So this module wraps the constructors of the two classes that take a proto:
`ConcreteComputation`, and `CompiledComputation`, which stands for a callee while its
caller is traced. Each is made while the one that it copies from is still alive.

Nothing can tell when a bare proto or its bytes are gone. So `to_proto` is wrapped too,
and keeps the entries until Python exits. Our own code uses `proto_of`, which does not.
"""

import functools
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import federated_language as fl
from federated_language.framework import CompiledComputation, ConcreteComputation
from federated_language.proto.computation_pb2 import Computation

from tff_xla._src.frontends.local_computation import LocalComputation

_TYPE_URL = "tff_xla/leaf-key"
_registered = weakref.WeakValueDictionary[bytes, LocalComputation]()
_exported: set[LocalComputation] = set()


class UnknownKeyError(LookupError):
    """The proto holds a key of another process, or one whose entry has been freed."""


def register(local_comp: LocalComputation) -> ConcreteComputation:
    """Returns an `fl` computation that stands for `local_comp`, and keeps it alive."""
    key = uuid.uuid4().bytes
    _registered[key] = local_comp
    proto = Computation(type=local_comp.signature.to_proto())
    proto.xla.hlo_module.type_url = _TYPE_URL
    proto.xla.hlo_module.value = key
    return ConcreteComputation(
        computation_proto=proto,
        context_stack=fl.framework.get_context_stack(),
        annotated_type=local_comp.signature,
    )


def holds_key(proto: Computation) -> bool:
    """Tells whether `register` made this proto."""
    return proto.xla.hlo_module.type_url == _TYPE_URL


def find(proto: Computation) -> LocalComputation:
    """Returns the local computation whose key `proto` holds."""
    if (local_comp := _registered.get(proto.xla.hlo_module.value)) is None:
        raise UnknownKeyError(
            "This computation refers to a `tff_xla.computation` of another process, or "
            "to one that has been freed. That is a Python function, which is not "
            "serialised with the computation. Run the code that defines the "
            "computation in this process, and keep the computation or its `to_proto()`."
        )
    return local_comp


def proto_of(computation: ConcreteComputation) -> Computation:
    """Returns the proto, whose keys are valid for as long as `computation` lives."""
    return _to_proto(computation)


def entries_in(proto: Computation) -> Iterator[LocalComputation]:
    """Yields the entry of each key in `proto`, at any depth, unless it is unknown."""
    pending = [proto]
    while pending:
        node = pending.pop()
        match node.WhichOneof("computation"):
            case "lambda":
                pending.append(getattr(node, "lambda").result)
            case "block":
                pending += node.block.result, *(x.value for x in node.block.local)
            case "call":
                pending += node.call.function, node.call.argument
            case "struct":
                pending += (element.value for element in node.struct.element)
            case "selection":
                pending.append(node.selection.source)
            case "xla" if holds_key(node):
                if local_comp := _registered.get(node.xla.hlo_module.value):
                    yield local_comp


def _keeping_entries(cls: Any) -> Callable[..., None]:
    initialize, to_proto = cls.__init__, cls.to_proto

    @functools.wraps(initialize)
    def wrapped(self: Any, *args: object, **kwargs: object) -> None:
        initialize(self, *args, **kwargs)
        if entries := frozenset(entries_in(to_proto(self))):
            self._tff_xla_entries = entries

    return wrapped


_to_proto = ConcreteComputation.to_proto


@functools.wraps(_to_proto)
def _export(self: ConcreteComputation) -> Computation:
    _exported.update(getattr(self, "_tff_xla_entries", ()))
    return _to_proto(self)


CompiledComputation.__init__ = _keeping_entries(CompiledComputation)
ConcreteComputation.__init__ = _keeping_entries(ConcreteComputation)
ConcreteComputation.to_proto = _export
