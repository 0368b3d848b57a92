"""Arrays that are larger than their contents."""

import dataclasses
from typing import Any

import jax

from tff_xla._src.base.types import Array


@dataclasses.dataclass(frozen=True, order=True)
class Dim:
    """A size that is known only at run time. Axes of one `Dim` have the same size."""

    name: str
    bound: int  # The padded size, at least 1.
    may_be_empty: bool = False
    only: tuple[int, ...] = ()  # If any are given, no other size occurs.
    least: int = 1  # No size is below it, except 0.
    # If given, code that would be compiled for more sizes than this is refused.
    most_cases: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """An array whose contents are a corner of `data`. The rest may hold anything.

    `dims` and `sizes` have one entry for each axis, `None` where it is not padded.
    Mapping over the leaves stacks or unstacks such arrays, each with its own sizes.
    """

    data: Any  # An array. While calls are nested, it may be `Padded` itself.
    sizes: tuple[Any, ...]  # int32 scalars.
    dims: tuple[Dim | None, ...] = dataclasses.field(metadata={"static": True})

    def cropped(self) -> Array:
        """Returns the contents. The sizes must be concrete."""
        return self.data[tuple(slice(s if s is None else int(s)) for s in self.sizes)]


def is_padded(value: object) -> bool:
    """An `is_leaf` for `jax.tree` that stops at `Padded`."""
    return isinstance(value, Padded)
