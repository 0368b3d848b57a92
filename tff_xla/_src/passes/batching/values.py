"""The values of a chunk: one array for all its clients, or a row for each."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base.types import ArrayLike, Jaxpr
from tff_xla._src.passes.pipeline import Pipeline


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batched:
    """An array with a row for each client."""

    rows: jax.Array


Value = Batched | ArrayLike


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The clients that run some code together."""

    size: int
    active: jax.Array | None  # Those that would run it alone too; `None` for all.
    pipeline: Pipeline  # It tells which of the faster forms to use.
    in_loop: bool = False
    may_be_idle: bool = False  # Whether no client at all may be active.

    def only(self, active: jax.Array) -> "Chunk":
        size = len(active)
        return dataclasses.replace(self, size=size, active=active, may_be_idle=True)

    def rows(self, value: Value) -> jax.Array:
        """Returns a row for each client, also of a value that they share."""
        if isinstance(value, Batched):
            return value.rows
        return lax.broadcast(jnp.asarray(value), (self.size,))

    def matching(self, values: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
        """Makes the flagged values `Batched`."""
        pairs = zip(values, flags, strict=True)
        return [Batched(self.rows(x)) if flag else x for x, flag in pairs]


class Run(Protocol):
    """Evaluates a jaxpr for a chunk."""

    def __call__(
        self, jaxpr: Jaxpr, chunk: Chunk, args: Sequence[Value]
    ) -> list[Value]: ...


def flags_of(values: Sequence[Value]) -> list[bool]:
    return [isinstance(value, Batched) for value in values]


def map_rows(
    fn: Callable[[jax.Array], jax.Array], values: Sequence[Value]
) -> list[Value]:
    """Applies `fn` to the values that are batched."""
    return [Batched(fn(x.rows)) if isinstance(x, Batched) else x for x in values]
