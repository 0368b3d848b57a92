"""What a leaf can do with a sequence."""

import abc
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.types import Array


class Sequence(abc.ABC):
    """A sequence of pytrees. No method copies the elements."""

    @property
    @abc.abstractmethod
    def length(self) -> jax.Array:
        """The number of elements, as an int32."""

    @abc.abstractmethod
    def reduce(self, initial: Any, fn: Callable[[Any, Any], Any]) -> Any:
        """Returns the state after `state = fn(state, element)` for each element."""

    @abc.abstractmethod
    def map(self, fn: Callable[[Any], Any]) -> "Sequence":
        """Returns the sequence of `fn(element)`."""

    @abc.abstractmethod
    def shuffle(self, key: jax.Array) -> "Sequence":
        """Returns the elements in an order that depends only on `key` and `length`."""

    @abc.abstractmethod
    def repeat(self, n: Any) -> "Sequence":
        """Returns all the elements, `n` times over."""

    @abc.abstractmethod
    def take(self, n: Any) -> "Sequence":
        """Returns the first `n` elements, or all if `n` is larger or negative."""

    @abc.abstractmethod
    def batch(self, size: int) -> "Sequence":
        """Stacks each `size` elements on a new first axis. The last may be short."""

    @abc.abstractmethod
    def restructure(self, fn: Callable[[Any], Any]) -> "Sequence":
        """As `map`, for an `fn` that only moves arrays between containers."""

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        self.__iter__()

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "The length of a sequence is not known while it is compiled, so Python "
            "cannot count or loop over it. Use `.reduce(initial, fn)` and `.length`."
        )


def shuffled_indices(key: jax.Array, length: Any, capacity: Any) -> jax.Array:
    """Returns `capacity` indices; the first `length` do not depend on `capacity`."""
    seed = jax.random.bits(key, (2,), np.uint32)
    with jax.threefry_partitionable(True):  # Each index has its own bits.
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        bits = jax.random.bits(key, (capacity,), np.uint32)
    index = jnp.arange(capacity, dtype=np.int32)
    ranks = jnp.where(index < length, bits, np.uint32(2**32 - 1))
    return jax.lax.sort((ranks, index), num_keys=1, is_stable=True)[1]


def batch_size(size: Any) -> int:
    """Validates the argument of `batch`."""
    if operator.index(size) < 1:
        raise ValueError(f"`batch` needs a size of at least 1, got {size}.")
    return operator.index(size)


NEGATIVE_REPEAT = "`repeat` needs a count of at least 0."
UNEVEN_BATCH = "`batch` cannot stack elements of different shapes."


# One tensor or sequence of a struct that has been flattened.
FlatValue = Array | Sequence
