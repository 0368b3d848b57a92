"""The one type that every front end produces."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import federated_language as fl

from tff_xla._src.base import scopes
from tff_xla._src.base.jaxprs.fingerprints import Hasher

_MAX_CONSTANT_BYTES = 2**32


def require_moderate_constants(size: int) -> None:
    """Refuses huge constants: one can declare any shape while it stores one value."""
    if size > _MAX_CONSTANT_BYTES:
        raise ValueError(
            f"Constants declare impossible shapes, of {size:,} bytes in all; the limit "
            "is 4 GiB. If they are right, use `tf.fill`, or pass them as arguments."
        )


@dataclasses.dataclass(frozen=True)
class DatasetUse:
    """What a TensorFlow graph does with datasets; see `planning.pipelines`."""

    redraws: bool = False  # Those that it returns may differ from pass to pass.
    rereads: bool = False  # It may go over one of those that it takes more than once.
    # Runs it, and leaves those that it returns for another graph to evaluate.
    as_pipelines: Callable[[Sequence[Any]], Sequence[Any]] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class LocalComputation:
    """Unplaced code, as a JAX function from flat values to flat values.

    It runs with 64-bit types on, either traced or on concrete values:

    * A tensor is a NumPy or JAX array. When traced, its sizes may be symbolic.
    * A tensor of strings is a NumPy array of `bytes` objects, traced or not.
    * A sequence is a `sequences.Sequence` of tuples of flat values. When traced it is
      `Indexed`, or `Listed` if it is empty or holds strings.

    If it cannot be traced it raises `NotCompilableError`, and is then run stepwise.
    """

    name: str
    signature: fl.FunctionType
    function: Callable[[Sequence[Any]], Sequence[Any]]
    unsupported: frozenset[str] = frozenset()  # Ops that keep it from running at all.
    # If set, another process runs it when it is not compiled. This takes the flat
    # values of all the clients and their number, or `None`, and returns all results.
    elsewhere: Callable[[Sequence[Any], int | None], list[Any]] | None = None
    is_remote: bool = False  # Whether it always runs `elsewhere`, and is never traced.
    datasets: DatasetUse = DatasetUse()
    # Of a JAX function: the hashes of its first trace, and its Python code, which
    # `function` may replace with that trace.
    hashed: Hasher | None = None
    as_written: Callable[[Sequence[Any]], Sequence[Any]] | None = None


is_final = contextvars.ContextVar("is_final", default=False)


@contextlib.contextmanager
def final(value: bool) -> Iterator[None]:
    """Says whether it is certain that nothing differentiates the calls in the block.

    A replayed trace keeps a custom derivative only for the reverse mode.
    """
    with scopes.setting(is_final, value):
        yield
