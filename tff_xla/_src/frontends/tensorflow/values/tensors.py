"""Tensors as the evaluator holds them, and what rules may ask about them.

XLA needs shapes, axes and the like while tracing, but a graph computes them as
tensors. So besides JAX arrays the evaluator has three kinds of tensor that it knows:

* a NumPy array, which is also the only form of strings;
* `Sizes`, integers of which some are symbolic;
* `Deferred`, a tracer made from constants alone, computed only if someone asks.

`Tensor` is any of the four, and every function here accepts them all. A rule that gets
JAX arrays may still ask about its inputs: `origin` finds what they were converted from.
"""

import contextlib
import contextvars
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import errors, scopes
from tff_xla._src.base.types import Array, DType, Shape, Size
from tff_xla._src.values import structures

_MAX_DEPTH = 64  # Of a chain of deferred values, each of which takes Python frames.


@dataclasses.dataclass(frozen=True, eq=False)
class Sizes:
    """An integer tensor whose `items`, an array of objects, are each a `Size`."""

    items: np.ndarray
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape

    @property
    def ndim(self) -> int:
        return self.items.ndim


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """A tracer, and a function for its value, or for `None` if that is not constant."""

    tracer: jax.Array
    compute: Callable[[], np.ndarray | None]
    depth: int  # How deeply `compute` recurses.

    @property
    def shape(self) -> Shape:
        return self.tracer.shape

    @property
    def ndim(self) -> int:
        return self.tracer.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.tracer.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Mixed(Deferred):
    """A traced vector of scalars, some of them known: the `i, 0` of `x[i, 0:2]`."""

    parts: Sequence["Tensor"]


Tensor = Array | Sizes | Deferred


def defer(
    x: object, compute: Callable[[], np.ndarray | None], sources: Sequence[object]
) -> Any:
    """Marks `x`, if it is a tracer, as one that `compute` can make from `sources`."""
    depth = 1 + max((getattr(source, "depth", 0) for source in sources), default=0)
    if not isinstance(x, jax.core.Tracer) or depth > _MAX_DEPTH:
        return x
    return Deferred(x, compute, depth)


_origins: contextvars.ContextVar[dict[int, Tensor]] = contextvars.ContextVar("origins")


@contextlib.contextmanager
def as_jax(values: Sequence[Tensor]) -> Iterator[list[Array]]:
    """Converts `values` for a rule; inside the block, what was known still is."""
    arrays: list[Any] = [x if structures.is_text(x) else to_jax(x) for x in values]
    origins = {id(a): x for a, x in zip(arrays, values, strict=True)}
    with scopes.setting(_origins, origins):
        yield arrays


def origin(x: Tensor) -> Tensor:
    """Returns the evaluator's own form of an input of the current rule."""
    return _origins.get({}).get(id(x), x)


def to_jax(x: Tensor | np.generic) -> jax.Array:
    """Returns a tensor of numbers as a JAX array."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, Deferred):
        return x.tracer
    if isinstance(x, Sizes):
        items = [scalar(item, x.dtype) for item in x.items.flat]
        return jnp.stack(items).reshape(x.shape) if x.ndim else items[0]
    if not isinstance(x, np.ndarray | np.generic):
        raise TypeError(f"Expected a tensor, but got a {type(x).__name__}.")
    if structures.is_text(x):
        raise errors.NotCompilableError("it computes with strings")
    if x.size > 1 and not any(x.strides):  # Keeps a filled array out of the program.
        return jnp.full(x.shape, np.asarray(x.flat[0]))
    return jnp.asarray(x)


def scalar(size: Size, dtype: DType = np.int32) -> jax.Array:
    """Returns a size as a JAX array, made without 64 bits unless `dtype` has them."""
    if not is_symbolic(size):
        return jnp.asarray(np.array(size).astype(dtype))
    with jax.enable_x64(np.dtype(dtype).itemsize >= 8):
        return jnp.asarray(size).astype(dtype)


def known(x: Tensor) -> np.ndarray | None:
    """Returns the value of `x` if it is known while tracing, else `None`."""
    x = origin(x)
    if isinstance(x, Deferred):
        return x.compute()
    return None if isinstance(x, jax.core.Tracer | Sizes) else np.asarray(x)


def static(x: Tensor, what: str) -> np.ndarray:
    """Returns the value of `x`, which XLA needs now. `what` is e.g. "the axis"."""
    if (value := known(x)) is None:
        source = "a size that varies" if isinstance(origin(x), Sizes) else "the data"
        raise errors.NotCompilableError(f"{what} depends on {source}")
    return value


def integer(x: Tensor, what: str) -> int:
    """Returns a static tensor of one element as an `int`."""
    return int(static(x, what).item())


def integers(x: Tensor, what: str) -> tuple[int, ...]:
    """Returns the elements of a static tensor as `int`s."""
    return tuple(map(int, static(x, what).flat))


def symbolic(x: Tensor, what: str) -> np.ndarray:
    """Returns an integer tensor as an array of objects, each a `Size`."""
    x = origin(x)
    return x.items if isinstance(x, Sizes) else static(x, what).astype(object)


def shape(x: Tensor, what: str = "a shape") -> Shape:
    """Returns the elements of an integer tensor, which may be symbolic."""
    return tuple(symbolic(x, what).flat)


def size(x: Tensor, what: str = "a size") -> Size:
    """Returns an integer tensor of one element, which may be symbolic."""
    return symbolic(x, what).item()


def is_symbolic(*sizes: Any) -> bool:
    """Tells whether any of `sizes` is known only at run time."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def from_sizes(items: object, dtype: DType) -> np.ndarray | Sizes:
    """Returns the tensor of a `Size`, or of nested lists or an array of them."""
    array = np.array(items, dtype=object)
    if not is_symbolic(*array.flat):
        return array.astype(np.int64).astype(dtype)
    plain = [x if is_symbolic(x) else operator.index(x) for x in array.flat]
    return Sizes(np.array(plain, dtype=object).reshape(array.shape), np.dtype(dtype))


def decide(compare: Callable[[Size, Size], object], a: Size, b: Size) -> bool | None:
    """Returns `compare(a, b)` if it is the same for all run-time sizes, else `None`."""
    if compare in (operator.eq, operator.ne):
        if a == b:
            return compare is operator.eq
        # A symbolic `==` is also false when it cannot tell.
        apart = decide(operator.lt, a, b) or decide(operator.gt, a, b)
        return compare is operator.ne if apart else None
    try:
        return bool(compare(a, b))
    except jax.errors.InconclusiveDimensionOperation:
        return None


def same_size(a: Size, b: Size) -> bool:
    """Returns `a == b`, or raises `NotCompilableError` if that varies."""
    if (answer := decide(operator.eq, a, b)) is None:
        raise errors.NotCompilableError(f"it matters whether the size {a} is {b}")
    return answer


def is_number(x: object) -> TypeGuard[Tensor]:
    """Tells whether `x` is a tensor that XLA can hold."""
    if isinstance(x, np.ndarray):
        return x.dtype != object
    return isinstance(x, jax.Array | Sizes | Deferred)


def concrete(x: Tensor) -> np.ndarray | jax.Array:
    """Returns a tensor in the form that the rest of the compiler takes."""
    return x if isinstance(x, np.ndarray) else to_jax(x)


def namespace(*values: Tensor | np.generic) -> tuple[ModuleType, list[Any]]:
    """Returns NumPy if all `values` are its arrays, else JAX; and them, for it."""
    if all(isinstance(x, np.ndarray | np.generic) for x in values):
        return np, list(values)
    return jnp, list(map(to_jax, values))


def same(a: Any, b: Any) -> bool:
    """Tells whether two values are certainly equal, without computing anything."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, jax.Array | Deferred):
        return False
    if not isinstance(a, np.ndarray | Sizes):
        return a == b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if isinstance(a, Sizes):
        return a.items.tolist() == b.items.tolist()
    return a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def is_static(x: Tensor) -> bool:
    """Tells whether `shape`, `size` and `symbolic` accept `x`."""
    return isinstance(origin(x), Sizes) or known(x) is not None
