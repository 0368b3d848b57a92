"""`tff_xla.federated_stack`, the one intrinsic that `fl` does not define."""

import federated_language as fl

URI = "tff_xla_federated_stack"


def federated_stack(value: object) -> fl.Value:
    """Stacks `{T}@CLIENTS` at the server, on a new first axis, in client order.

    It is for what no sum or fold can compute: medians, Krum, a report for each client.
    The server holds all the members. Cohorts of similar sizes share one program.

    Args:
        value: A tensor or a struct of tensors at the clients, inside a
            `federated_computation`. Each tensor must have one shape on all clients.

    Returns:
        The same structure at the server, with a row for each client in each tensor.

    Raises:
        TypeError: If `value` is not at the clients, or holds a sequence.

    Examples:
        >>> @fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
        ... def collect(x):
        ...     return tff_xla.federated_stack(x)
        >>> print(collect.type_signature)
        ({float32}@CLIENTS -> float32[?]@SERVER)
        >>> print(collect([3.0, 1.0, 2.0]))
        [3. 1. 2.]
    """
    placed = fl.framework.ensure_federated_value(
        fl.to_value(value, type_spec=None), fl.CLIENTS, "value to be stacked"
    )
    member = placed.type_signature.member
    signature = fl.FunctionType(
        fl.FederatedType(member, fl.CLIENTS),
        fl.FederatedType(stacked_type(member), fl.SERVER),
    )
    return fl.Value(fl.framework.Intrinsic(URI, signature))(placed)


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
