"""Philox 4x32-10 (Salmon et al., 2011), the generator behind TensorFlow's random ops.

Each value of a 128-bit counter gives one block of four 32-bit words. All arithmetic is
on such words, since accelerators emulate wider ones.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

from tff_xla._src.base import compat
from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

Words = Sequence[Any]  # The uint32s of one long number, the lowest first.

BLOCKS_PER_SAMPLE = 256  # What TensorFlow sets aside for a sample that may be redrawn.
ZERO = np.uint32(0)

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))
_HALF = np.uint32(0xFFFF)
_ROUNDS = 10


class Stream(NamedTuple):
    """A key of two words, and the four of the counter of the first block."""

    key: Words
    counter: Words

    def skip(self, count: ArrayLike, times: int = 1) -> "Stream":
        """Returns the stream that starts `count * times` blocks later."""
        return Stream(self.key, add(self.counter, product(count, times)))


def product(count: ArrayLike, times: int) -> Words:
    """Returns `count * times`, for a count that fits a word."""
    count = jnp.asarray(count, np.uint32)
    if times == 1:
        return [count]
    return [count * np.uint32(times), _high_word_p.bind(count, times=times)]


def _high_word(x: jax.Array, *, times: int) -> jax.Array:
    """By half words: JAX 0.10 cannot compile `lax.mulhi` for several devices."""
    (a, b), (c, d) = (x >> 16, x & _HALF), map(np.uint32, divmod(times, 2**16))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + (b * c + (middle & _HALF) >> 16)


# One equation, since padding and batching trace the bodies of loops many times.
_high_word_p: core.Primitive = compat.define_primitive(
    "tff_xla_high_word",
    lambda x, *, times: x,
    impl=_high_word,
    lowering=compat.lower_fun(_high_word, multiple_results=False),
    batch=lambda xs, axes, *, times: (_high_word_p.bind(*xs, times=times), *axes),
)


def add(x: Words, y: Words) -> Words:
    """Returns the sum, in as many words as `x` has."""
    total: list[jax.Array] = []
    carry: Any = np.False_
    for i, word in enumerate(x):
        total.append(jnp.add(word, y[i] if i < len(y) else ZERO) + carry)
        carry = (total[-1] < word) | carry & (total[-1] == word)
    return total


def join(low: jax.Array, high: jax.Array) -> jax.Array:
    """Returns the uint64s of pairs of words."""
    return low.astype(np.uint64) | (high.astype(np.uint64) << 32)


def split(*numbers: Any) -> list[Any]:
    """Returns two words for each integer, as its conversion to uint64 has them."""
    words = []
    for x in numbers:
        high = x >> 16 >> 16  # For a shorter integer, this spreads the sign.
        words += [x.astype(np.uint32), high.astype(np.uint32)]
    return words


def seeded_by(words: Words) -> Stream:
    a, b, c, d = words
    return Stream([a, b], [ZERO, ZERO, c, d])


def fresh() -> Stream:
    """Returns a stream that differs between clients, steps and calls."""
    return seeded_by(list(effects.fresh_bits()))


@jax.jit
def block(stream: Stream) -> list[jax.Array]:
    """Returns the four words of the first block; the counter may be an array."""

    def mix(state: Words, _: None) -> tuple[Words, None]:
        left, right, a, b, c, d = state
        low_a, high_a = product(a, _MULTIPLIERS[0])
        low_c, high_c = product(c, _MULTIPLIERS[1])
        key = jnp.add(left, _KEY_STEPS[0]), jnp.add(right, _KEY_STEPS[1])
        return (*key, high_c ^ b ^ left, low_c, high_a ^ d ^ right, low_a), None

    # Without a loop, XLA computes the block again for each element that needs a word.
    start: Words = (*stream.key, *jnp.broadcast_arrays(*stream.counter))
    return list(lax.scan(mix, start, length=_ROUNDS, unroll=_ROUNDS // 2)[0][2:])


def positions(shape: Sequence[Size]) -> jax.Array:
    """Returns each element's position in row-major order, as a uint32."""
    total = jnp.zeros(shape, np.uint32)
    for axis in range(len(shape)):
        stride = tensors.scalar(math.prod(shape[axis + 1 :]), np.uint32)
        total += lax.broadcasted_iota(np.uint32, tuple(shape), axis) * stride
    return total
