"""Checks values against the types that a proto declares for them.

`fl` checks a computation while it is built, but not when it is read from bytes.
"""

import federated_language as fl

from tff_xla._src.compiler.planning.builder import Value
from tff_xla._src.compiler.planning.plan import Var
from tff_xla._src.values import structures


def malformed(problem: str) -> ValueError:
    """Returns the error for a proto that no tracing can have made."""
    return ValueError(f"The computation is malformed: {problem}.")


def require(
    value: Value, type_spec: fl.Type | None, what: str, local: bool = True
) -> None:
    """Raises unless `value` can be of this type.

    In `local` code, a value without a placement may differ between the clients.
    """
    if not _fits(value, type_spec, local):
        raise malformed(f"{what} is not of its declared type, {type_spec}")


def _fits(value: Value, type_spec: fl.Type | None, may_differ: bool) -> bool:
    if isinstance(type_spec, fl.FederatedType):
        return _fits(value, type_spec.member, not type_spec.all_equal)
    if isinstance(type_spec, fl.StructType):
        if not isinstance(value, tuple) or len(value) != len(type_spec):
            return False
        return all(_fits(*x, may_differ) for x in zip(value, type_spec, strict=True))
    if isinstance(type_spec, fl.TensorType | fl.SequenceType):
        if not isinstance(value, Var) or (value.per_client and not may_differ):
            return False
        return _agree(value.type, type_spec)
    if isinstance(type_spec, fl.FunctionType):
        return callable(value)
    return value == (None if type_spec is None else ())


def _agree(a: fl.Type, b: fl.Type) -> bool:
    """Either type may know less about a size, or a name, than the other."""
    if a is b:
        return True
    if isinstance(a, fl.SequenceType) and isinstance(b, fl.SequenceType):
        xs, ys = structures.flat_types(a.element), structures.flat_types(b.element)
        return len(xs) == len(ys) and all(map(_agree, xs, ys))
    if not (isinstance(a, fl.TensorType) and isinstance(b, fl.TensorType)):
        return False
    if a.dtype != b.dtype or a.shape is None or b.shape is None:
        return a.dtype == b.dtype
    return len(a.shape) == len(b.shape) and all(
        m is None or n is None or m == n for m, n in zip(a.shape, b.shape, strict=True)
    )
