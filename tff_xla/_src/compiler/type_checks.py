"""Checks values against the types that a proto declares for them.

`fl` checks a computation while it is built, but not when it is read from bytes.
"""

import federated_language as fl

from tff_xla._src import structures
from tff_xla._src.compiler.builder import Value
from tff_xla._src.compiler.plan import Var


def malformed(problem: str) -> ValueError:
    """Returns the error for a proto that no tracing can have made."""
    return ValueError(f"The computation is malformed: {problem}.")


def require(value: Value, spec: fl.Type | None, what: str, local: bool = True) -> None:
    """Raises unless `value` can be a `spec`.

    In `local` code, a value without a placement may differ between the clients.
    """
    if not _fits(value, spec, local):
        raise malformed(f"{what} is not of its declared type, {spec}")


def _fits(value: Value, spec: fl.Type | None, may_differ: bool) -> bool:
    if isinstance(spec, fl.FederatedType):
        return _fits(value, spec.member, not spec.all_equal)
    if isinstance(spec, fl.StructType):
        return (
            isinstance(value, tuple)
            and len(value) == len(spec)
            and all(_fits(*pair, may_differ) for pair in zip(value, spec, strict=True))
        )
    if isinstance(spec, fl.TensorType | fl.SequenceType):
        return (
            isinstance(value, Var)
            and (may_differ or not value.per_client)
            and _agree(value.type, spec)
        )
    if isinstance(spec, fl.FunctionType):
        return callable(value)
    return value == (None if spec is None else ())


def _agree(a: fl.Type, b: fl.Type) -> bool:
    """Either type may know less about a size, or a name, than the other."""
    if a is b:
        return True
    if isinstance(a, fl.SequenceType) and isinstance(b, fl.SequenceType):
        xs, ys = structures.atom_types(a.element), structures.atom_types(b.element)
        return len(xs) == len(ys) and all(map(_agree, xs, ys))
    if not (isinstance(a, fl.TensorType) and isinstance(b, fl.TensorType)):
        return False
    if a.dtype != b.dtype or a.shape is None or b.shape is None:
        return a.dtype == b.dtype
    return len(a.shape) == len(b.shape) and all(
        m is None or n is None or m == n for m, n in zip(a.shape, b.shape, strict=True)
    )
