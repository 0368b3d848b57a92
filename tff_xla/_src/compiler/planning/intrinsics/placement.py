"""Intrinsics that move values or run code somewhere."""

import federated_language as fl

from tff_xla._src.compiler.planning.builder import Builder, Value
from tff_xla._src.compiler.planning.intrinsics.registry import intrinsic

ZIP_ALL_EQUAL = "tff_xla_zip_all_equal"  # The zip of `fl` forgets that they are equal.


@intrinsic(
    ZIP_ALL_EQUAL,
    "federated_broadcast",
    "federated_value_at_clients",
    "federated_value_at_server",
    "federated_zip_at_clients",
    "federated_zip_at_server",
)
def _share(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    """Needs no step: a plan has no placements, and all can read a shared value."""
    return argument


@intrinsic("federated_apply", "federated_map_all_equal")
def _apply(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    fn, value = argument
    return fn(value)


@intrinsic("federated_map")
def _map(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    return builder.at_clients(*argument)


@intrinsic("federated_eval_at_server")
def _eval_at_server(builder: Builder, type_spec: fl.Type, fn: Value) -> Value:
    return fn(None)


@intrinsic("federated_eval_at_clients")
def _eval_at_clients(builder: Builder, type_spec: fl.Type, fn: Value) -> Value:
    return builder.at_clients(fn, None)
