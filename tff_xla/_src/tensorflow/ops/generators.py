"""The state of a `tf.random.Generator`, which is a variable: a counter, then a key."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.random import distributions, philox, seeding
from tff_xla._src.tensorflow.values import resources, tensors


@op_registry.rule("RngReadAndSkip", "RngSkip", inputs="raw")
def _skip(
    node: graphs.Node, variable: resources.Handle, algorithm: Any, count: Any
) -> Any:
    seeding.require_philox(algorithm)
    state = tensors.to_jax(resources.read(variable))
    blocks = tensors.to_jax(count).astype(np.uint64) * philox.BLOCKS_PER_SAMPLE
    words = philox.add(philox.split(*state[:2]), philox.split(blocks))
    counter = philox.join(*words[:2]), philox.join(*words[2:])
    resources.write(variable, state.at[:2].set(jnp.stack(counter).astype(state.dtype)))
    return state[:3] if node.op == "RngReadAndSkip" else None


@op_registry.rule("NonDeterministicInts", defaults={"dtype": np.dtype(np.int64)})
def _entropy(node: graphs.Node, shape: Any) -> Any:
    return distributions.bits(philox.fresh(), tensors.shape(shape), node["dtype"])
