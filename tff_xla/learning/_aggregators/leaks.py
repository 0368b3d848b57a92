"""Follows the clients' data through an aggregator, to see if any avoids the noise.

It evaluates the federated code that the aggregator traced, with a `Level` in place of
each value. All results of a local computation count as depending on all its arguments.
"""

import collections
import enum
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import federated_language as fl
from federated_language.proto.computation_pb2 import Computation

from tff_xla.learning._aggregators.noise import Release

_MAPS = {
    fl.framework.FEDERATED_APPLY.uri,
    fl.framework.FEDERATED_MAP.uri,
    fl.framework.FEDERATED_MAP_ALL_EQUAL.uri,
}
_ZIPS = {
    fl.framework.FEDERATED_ZIP_AT_CLIENTS.uri,
    fl.framework.FEDERATED_ZIP_AT_SERVER.uri,
}


class Level(enum.IntEnum):
    """What a value tells of the clients."""

    PRIVATE = 0  # Nothing that has had no noise.
    OWN = 1  # At a client: its own data.
    SUMMED = 2  # At the server: an aggregate of such values, which noise can hide.
    SHARED = 3  # One client has changed what others send, which no clipping bounds.


Abstract = Level | tuple[Any, ...] | Callable[[Any], Any]
Scope = MutableMapping[str, Abstract]


class Findings(NamedTuple):
    releases: int  # How many times noise is added.
    leaks: bool  # Whether the state or the update depends on data without noise.


def position() -> int:
    """Returns how far the federated computation that is being traced has come."""
    return len(_bindings())


def since(start: int, results: Any) -> Findings:
    """Looks at what has been traced from the position `start` on, to give `results`."""
    evaluator, scope = _Evaluator(), dict[str, Abstract]()
    for name, block in _bindings()[start:]:
        scope[name] = evaluator.value(block.to_proto(), scope)
    result = evaluator.value(fl.to_value(results, None).comp.to_proto(), scope)
    return Findings(evaluator.releases, _worst(result) != Level.PRIVATE)


def _bindings() -> list[tuple[str, Any]]:
    return fl.framework.get_context_stack().current.symbol_bindings


class _Evaluator:
    def __init__(self) -> None:
        self.releases = 0

    def value(self, proto: Computation, scope: Scope) -> Abstract:
        match proto.WhichOneof("computation"):
            case "reference" if proto.reference.name in scope:
                return scope[proto.reference.name]
            case "reference":
                return _input(fl.Type.from_proto(proto.type))
            case "selection":
                source = self.value(proto.selection.source, scope)
                if isinstance(source, tuple):
                    return source[proto.selection.index]
                return source
            case "struct":
                return tuple(self.value(e.value, scope) for e in proto.struct.element)
            case "block":
                inner = collections.ChainMap({}, scope)
                for local in proto.block.local:
                    inner[local.name] = self.value(local.value, inner)
                return self.value(proto.block.result, inner)
            case "lambda":
                fn = getattr(proto, "lambda")
                return lambda x: self.value(
                    fn.result, collections.ChainMap({fn.parameter_name: x}, scope)
                )
            case "call":
                argument = self.value(proto.call.argument, scope)
                return _call(self.value(proto.call.function, scope), argument)
            case "intrinsic" if proto.type.HasField("function"):
                return lambda x: _intrinsic(proto, x)
            case "xla":
                fields = proto.type.function.parameter.struct.element
                if tuple(field.name for field in fields) == Release._fields:
                    return self._release
        return Level.PRIVATE  # A constant, or a local computation.

    def _release(self, argument: Any) -> Level:
        self.releases += 1
        given = Release(*map(_worst, argument))
        if given.bounded_sums == Level.SHARED or given.noise_state or given.key:
            return Level.SHARED
        return Level.PRIVATE


def _call(function: Abstract, argument: Abstract) -> Abstract:
    return function(argument) if callable(function) else _worst((function, argument))


def _intrinsic(proto: Computation, argument: Any) -> Abstract:
    if proto.intrinsic.uri in _ZIPS:
        return argument
    if proto.intrinsic.uri in _MAPS and isinstance(argument, tuple):
        return _call(*argument)
    level, signature = _worst(argument), fl.Type.from_proto(proto.type)
    if _at_clients(signature.result):
        return Level.SHARED if level >= Level.SUMMED else level
    # Even a sum of constants tells how many clients there were.
    return max(level, Level.SUMMED) if _at_clients(signature.parameter) else level


def _worst(value: Abstract) -> Level:
    if isinstance(value, tuple):
        return max(map(_worst, value), default=Level.PRIVATE)
    return _worst(value(Level.PRIVATE)) if callable(value) else value


def _input(type_spec: fl.Type | None) -> Abstract:
    """Returns the level of what the aggregator is given."""
    if isinstance(type_spec, fl.StructType):
        return tuple(map(_input, type_spec))
    is_own = getattr(type_spec, "placement", None) is fl.CLIENTS
    return Level.OWN if is_own else Level.PRIVATE


def _at_clients(type_spec: fl.Type | None) -> bool:
    return _worst(_input(type_spec)) == Level.OWN
