"""Where a random op's stream comes from: its inputs, its attributes, or entropy.

An op with `seed` attributes has a generator, which advances each time the op runs. It
is on the heap, so it starts afresh in each call of the leaf, as in a new session.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import effects
from tff_xla._src.leaves.tensorflow import graphs, heap, philox, registry, tensors

PHILOX = np.int32(1)
_AUTOMATIC = np.int32(3)
_STATEFUL: set[str] = set()
_START = np.zeros(2, np.uint32)


def rule(*ops: str, **defaults: Any) -> Callable[[Any], Any]:
    """Registers a rule for the stateless and the stateful versions of a random op."""
    stateless = [op for op in ops if op.startswith("Stateless")]
    stateful = [op for op in ops if op not in stateless]
    _STATEFUL.update(stateful)

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        # The evaluator may run a rule again to fold constants, unless it is "raw".
        @registry.rule(
            *stateful, defaults={"seed": 0, "seed2": 0, **defaults}, inputs="raw"
        )
        @functools.wraps(function)
        def once(node: graphs.Node, *inputs: Any) -> Any:
            with tensors.as_jax(inputs) as converted:
                return function(node, *converted)

        return registry.rule(*stateless, defaults=defaults)(function)

    return register


def has_generator(node: graphs.Node) -> bool:
    """Tells whether the node is a random op that is seeded by its attributes."""
    return node.op in _STATEFUL and bool(node["seed"] or node["seed2"])


def _handle(node: graphs.Node) -> heap.Handle:
    return heap.Handle(f"{node.name} with seeds {node['seed']}, {node['seed2']}")


def generators(function: graphs.Function) -> heap.Heap:
    """Returns the generators that must exist before any loop can carry them."""
    return {_handle(node): _START for node in function.walk() if has_generator(node)}


def stream(
    node: graphs.Node, seeds: Sequence[jax.Array], count: tensors.Size, times: int = 1
) -> philox.Stream:
    """Returns the stream of a random op.

    Args:
      node: The op.
      seeds: Its inputs for that: none, a seed, or a key, a counter and an algorithm.
      count: How many stretches its generator advances by, if it has one.
      times: The number of blocks in a stretch.
    """
    if not seeds:
        return _advance(node, count, times) if has_generator(node) else philox.fresh()
    if len(seeds) == 1:
        return philox.scrambled(seeds[0])
    key, counter, algorithm = seeds
    require_philox(algorithm)
    return philox.Stream(philox.split(key[0]), philox.split(counter[0], counter[1]))


def require_philox(algorithm: Any) -> None:
    """Fails on ThreeFry, as TensorFlow does outside of XLA."""
    known = tensors.known(algorithm)
    name = tensors.to_jax(algorithm) if known is None else known
    effects.check((name == PHILOX) | (name == _AUTOMATIC), "Unsupported algorithm id")


def _advance(node: graphs.Node, count: tensors.Size, times: int) -> philox.Stream:
    used = list(tensors.to_jax(heap.current().get(_handle(node), _START)))
    blocks = philox.product(tensors.scalar(count, np.uint32), times)
    heap.write(_handle(node), jnp.stack(philox.add(used, blocks)))
    key, high = (philox.split(np.int64(node[name])) for name in ("seed", "seed2"))
    return philox.Stream(key, [*used, *high])
