"""What the rows of a table hold that a client has not touched."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Array, DType
from tff_xla._src.passes.rows.touched import take


@dataclasses.dataclass(frozen=True, eq=False)
class Base:
    """An array that is the same for all clients."""

    array: jax.Array
    finite: jax.Array  # If true, it holds no NaN and no infinity.


class Untouched(NamedTuple):
    """Those rows are `scalar` throughout, or those of `base`, or the product of both.

    That is so only if all of `conditions` are true when the program runs.
    """

    base: Base | None = None
    scalar: Array | None = None
    conditions: tuple[jax.Array, ...] = ()

    @property
    def kind(self) -> tuple[Base | None, bool]:
        """What must be the same in all steps of a loop, and in all branches."""
        return self.base, self.scalar is None

    def at(self, rows: jax.Array, shape: Sequence[int], dtype: DType) -> jax.Array:
        """Returns these rows, as an array of that shape."""
        if self.base is None:
            return lax.broadcast(self.scalar, shape)  # type: ignore[arg-type]
        x = take(self.base.array, rows).astype(dtype)
        return x if self.scalar is None else x * self.scalar


def after(eqn: core.JaxprEqn, operands: Sequence[Untouched | None]) -> Untouched | None:
    """Returns those of the result of an elementwise equation, or `None` if unknown."""
    known = [x for x in operands if x is not None]
    if len(known) < len(operands) or (result := _after(eqn, known)) is None:
        return None
    conditions = {id(c): c for x in (*known, result) for c in x.conditions}
    return result._replace(conditions=tuple(conditions.values()))


def _after(eqn: core.JaxprEqn, operands: list[Untouched]) -> Untouched | None:
    name, dtype = eqn.primitive.name, jaxprs.avals(eqn.outvars)[0].dtype
    scalars = [x.scalar for x in operands if x.base is None]
    if len(scalars) == len(operands):
        return Untouched(scalar=jaxprs.bind(eqn, scalars)[0])
    based = [x for x in operands if x.base is not None]
    first = based[0]
    assert first.base is not None
    if name in ("copy", "name", "stop_gradient"):
        return first
    if name in ("add", "add_any", "sub") and scalars:
        subtracted = name == "sub" and operands[0].base is None
        zero = jnp.equal(scalars[0], 0)  # type: ignore[arg-type]
        return None if subtracted else first._replace(conditions=(zero,))
    if any(x.kind != (first.base, True) for x in based):
        return None
    if name == "sub":
        return Untouched(None, jnp.zeros((), dtype), (first.base.finite,))
    if name == "mul" and scalars:
        return Untouched(first.base, scalars[0])
    if name == "select_n" and all(x.base for x in operands[1:]):
        return first
    if name == "convert_element_type" and _holds_all(dtype, first.base.array.dtype):
        return first
    return None


def _holds_all(dtype: DType, other: DType) -> bool:
    if not jnp.issubdtype(dtype, jnp.floating):
        return False
    wide, narrow = jnp.finfo(dtype), jnp.finfo(other)
    return dtype == other or (wide.nmant > narrow.nmant and wide.nexp >= narrow.nexp)
