"""`tff_xla.federated_stack`, the one intrinsic that `fl` does not define."""

from typing import Any

import federated_language as fl

URI = "tff_xla_federated_stack"


def federated_stack(value: Any) -> fl.Value:
    """Stacks `{T}@CLIENTS` at the server, on a new first axis, in client order.

    It is for what no fold can compute: medians, Krum, a report for each client. The
    server holds all the members, and each number of clients is compiled anew.

    >>> import numpy as np
    >>> @fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
    ... def collect(x):
    ...     return federated_stack(x)
    >>> print(collect.type_signature)
    ({float32}@CLIENTS -> float32[?]@SERVER)
    """
    value = fl.framework.ensure_federated_value(
        fl.to_value(value, type_spec=None), fl.CLIENTS, "value to be stacked"
    )
    member = value.type_signature.member
    signature = fl.FunctionType(
        fl.FederatedType(member, fl.CLIENTS),
        fl.FederatedType(stacked_type(member), fl.SERVER),
    )
    return fl.Value(fl.framework.Intrinsic(URI, signature))(value)


def stacked_type(type_spec: fl.Type) -> fl.Type:
    """Adds a first axis of unknown size to each tensor."""
    if isinstance(type_spec, fl.TensorType):
        shape = None if type_spec.shape is None else [None, *type_spec.shape]
        return fl.TensorType(type_spec.dtype, shape)
    if not isinstance(type_spec, fl.StructType):
        raise TypeError(
            f"`federated_stack` takes tensors and structs of them, not {type_spec}. "
            "Reduce a sequence on the clients first."
        )
    fields = [(name, stacked_type(field)) for name, field in type_spec.items()]
    if type_spec.python_container is None:
        return fl.StructType(fields)
    return fl.StructWithPythonType(fields, type_spec.python_container)
