"""What a local computation can do with a sequence."""

import abc
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array, PyTree

Count = int | np.integer | Array  # A scalar, which may be traced.
LONGEST = 2**31 - 1  # A length is an int32.


class Sequence(abc.ABC):
    """A sequence of pytrees, as a function given to `tff_xla.computation` sees it.

    Its length is not known while the function is compiled, so Python cannot loop over
    it; use `reduce`. No method copies the elements, or changes the sequence.

    Examples:
        >>> @tff_xla.computation(fl.SequenceType(np.int32))
        ... def sums_of_pairs(numbers):
        ...     return numbers.repeat(2).take(5).batch(2).map(jnp.sum)
        >>> [int(x) for x in sums_of_pairs([1, 2, 3])]
        [3, 4, 2]
    """

    @property
    @abc.abstractmethod
    def length(self) -> jax.Array:
        """The number of elements, as an int32."""

    @abc.abstractmethod
    def reduce(self, initial: PyTree, fn: Callable[[PyTree, PyTree], PyTree]) -> PyTree:
        """Runs `state = fn(state, element)` for each element, in order.

        Args:
            initial: The first state, a pytree of arrays or Python numbers.
            fn: Returns the next state. If it changes the state's structure, shapes or
                dtypes, the computation runs stepwise.

        Returns:
            The last state, or `initial` if the sequence is empty.
        """

    @abc.abstractmethod
    def map(self, fn: Callable[[PyTree], PyTree]) -> "Sequence":
        """Applies a function to each element.

        Args:
            fn: Takes an element, and returns a pytree of arrays.

        Returns:
            The sequence of its results.
        """

    @abc.abstractmethod
    def shuffle(self, key: jax.Array) -> "Sequence":
        """Puts the elements in a random order.

        Args:
            key: A JAX random key. The order depends only on it and on the length.

        Returns:
            The shuffled sequence.
        """

    @abc.abstractmethod
    def repeat(self, n: Count) -> "Sequence":
        """Goes through all the elements several times.

        Args:
            n: How many times; at least 0. It may be a traced integer.

        Returns:
            A sequence that is `n` times as long, but ends after 2**31 - 1 elements.
            With a huge `n`, `take` may follow it as it would an endless one.
        """

    @abc.abstractmethod
    def take(self, n: Count) -> "Sequence":
        """Keeps the first elements.

        Args:
            n: How many to keep, or a negative number for all. It may be traced.

        Returns:
            A sequence of at most `n` elements.
        """

    @abc.abstractmethod
    def batch(self, size: int) -> "Sequence":
        """Stacks consecutive elements of equal shapes on a new first axis.

        Args:
            size: How many elements a batch has; a Python integer of at least 1.

        Returns:
            The sequence of batches. The last may be short.
        """

    @abc.abstractmethod
    def restructure(self, fn: Callable[[PyTree], PyTree]) -> "Sequence":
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


def shuffled_indices(key: jax.Array, length: Count, capacity: Any) -> jax.Array:
    """Returns `capacity` indices; the first `length` do not depend on `capacity`."""
    seed = jax.random.bits(key, (2,), np.uint32)
    with jax.threefry_partitionable(True):  # Each index has its own bits.
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        bits = jax.random.bits(key, (capacity,), np.uint32)
    index = jnp.arange(capacity, dtype=np.int32)
    ranks = jnp.where(index < length, bits, np.uint32(2**32 - 1))
    return jax.lax.sort((ranks, index), num_keys=1, is_stable=True)[1]


def batch_size(size: int) -> int:
    """Validates the argument of `batch`."""
    if operator.index(size) < 1:
        raise ValueError(f"`batch` needs a size of at least 1, got {size}.")
    return min(operator.index(size), LONGEST)


NEGATIVE_REPEAT = "`repeat` needs a count of at least 0."
UNEVEN_BATCH = "`batch` cannot stack elements of different shapes."


# One tensor or sequence of a struct that has been flattened.
FlatValue = Array | Sequence
