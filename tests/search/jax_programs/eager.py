"""What the programs' oracles run on. Nothing here uses `tff_xla`."""

import functools

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np


class Sequence:
    """A leaf's sequence argument, as a list."""

    def __init__(self, elements):
        self.elements = list(elements)
        self.length = jnp.int32(len(self.elements))

    def reduce(self, initial, fn):
        return functools.reduce(fn, self.elements, initial)

    def map(self, fn):
        return Sequence(map(fn, self.elements))

    def shuffle(self, key):
        """Any order will do for the programs that are drawn."""
        return self

    def repeat(self, n):
        return Sequence(self.elements * int(n))

    def take(self, n):
        return self if n < 0 else Sequence(self.elements[: int(n)])

    def batch(self, size):
        starts = range(0, len(self.elements), size)
        return Sequence(
            jax.device_put(np.stack(self.elements[i : i + size])) for i in starts
        )


def value(given, spec):
    """Returns an argument as a leaf sees it."""
    if isinstance(spec, fl.SequenceType):
        return Sequence(value(element, spec.element) for element in given)
    if isinstance(spec, fl.StructType):
        return {name: value(given[name], member) for name, member in spec.items()}
    return jax.device_put(np.asarray(given, spec.dtype))


def convolve(x, kernel, strides, padding, spread, *rest):
    """The oracle pads first: JAX 0.10 is wrong on negative padding, as in gradients."""
    if jax.config.jax_disable_jit:
        space = [(*pair, step - 1) for pair, step in zip(padding, spread, strict=True)]
        config = [(0, 0, 0) if axis in "NC" else space.pop(0) for axis in rest[1][0]]
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), config)
        padding, spread = "VALID", None
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, spread, *rest)


def digest(vector):
    """An integer that depends on each element and on its place."""
    return vector @ jnp.arange(1, vector.shape[0] + 1)
