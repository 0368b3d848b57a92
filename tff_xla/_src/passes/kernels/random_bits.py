"""Draws the bits of `jax.random` in one sweep.

XLA's own loop writes whole arrays after every four of the hash's twenty rounds. Small
draws come here too, since each of those loops takes about 0.2 s to compile.
"""

import math

import jax
import numpy as np

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.passes.graph import Node
from tff_xla._src.passes.kernels import library

_ELEMENTS_PER_THREAD = 2**17


def install(node: Node) -> None:
    """Replaces a `random_bits` in which each draw is the hash of its index."""
    [keys], result = node.inputs, node.output.aval
    with jaxprs.context_of(node.eqn):
        by_index = jax.threefry_partitionable.value
    if not (by_index and compat.is_threefry(keys.aval.dtype)):
        return
    if node.params["bit_width"] > 32 or math.prod(node.params["shape"]) >= 2**32:
        return

    def run(keys: jax.Array) -> list[jax.Array]:
        words, plan = jax.random.key_data(keys), [result.size // _ELEMENTS_PER_THREAD]
        bits = library.call("random_bits", [words], result.shape, plan, dtype=np.uint32)
        return [bits.astype(result.dtype)]

    if result.size:
        node.replace("tff_xla_random_bits", run, [keys])
