"""Where a random op's stream comes from: its inputs, its attributes, or entropy.

An op with `seed` attributes has a generator for each path of calls that leads to it,
since TensorFlow inlines functions. It is on the heap, and advances as the op runs.
Where it starts in a run of the graph depends on its kind:

* *Steady*: every run draws equally many numbers, so it skips those of the earlier runs.
* *Varying*: each later run gets a stream of its own.
* *Restarting*: TensorFlow makes a dataset's functions anew for each iteration.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.graph import (
    Function,
    Node,
    op_registry,
    raw_rule,
)
from tff_xla._src.frontends.tensorflow.random import distributions, philox
from tff_xla._src.frontends.tensorflow.values import (
    Handle,
    Tensor,
    resources,
    tensors,
    to_jax,
)
from tff_xla._src.passes import effects

F = TypeVar("F", bound=Callable[..., object])

PHILOX = np.int32(1)
DATASETS = "a dataset"  # The path to a dataset's function, whoever iterates.
_AUTOMATIC = np.int32(3)
_STATEFUL: set[str] = set()
_START = np.zeros(5, np.uint32)


def rule(
    *ops: str, outputs: Sequence[str] = (), **defaults: object
) -> Callable[[F], F]:
    """Registers a rule for the stateless and the stateful versions of a random op."""
    stateless = [op for op in ops if op.startswith("Stateless")]
    stateful = [op for op in ops if op not in stateless]
    _STATEFUL.update(stateful)

    def register(function: F) -> F:
        # The evaluator may run a rule again to fold constants, unless it is "raw".
        @raw_rule(
            *stateful, outputs=outputs, defaults={"seed": 0, "seed2": 0, **defaults}
        )
        @functools.wraps(function)
        def once(node: Node, *inputs: Tensor) -> object:
            with tensors.as_jax(inputs) as converted:
                return function(node, *converted)

        return op_registry.rule(*stateless, defaults=defaults)(function)

    return register


def has_generator(node: Node) -> bool:
    """Tells whether the node is a random op that is seeded by its attributes."""
    return node.op in _STATEFUL and bool(node["seed"] or node["seed2"])


def _handle(path: Sequence[str], node: Node) -> Handle:
    return Handle(" > ".join([*path, node.name]))


class Generators:
    """The generators of the seeded ops in one graph.

    The state of each is five words: the blocks that this run has used (two words), the
    number of runs to skip, and what is added to each of the two seeds.
    """

    def __init__(self, main: Function, fixed_shapes: bool) -> None:
        self._turns, self._fixed_shapes = effects.turns.Turns(), fixed_shapes
        self._seeded = functools.cache(lambda f: any(map(has_generator, f.walk())))
        self._kinds: dict[Handle, str] = {}
        self._find(main, (), "steady")

    def _find(self, function: Function, path: Sequence[str], kind: str) -> None:
        if not self._seeded(function):
            return
        path = [*path, function.name]
        for node in function.nodes.values():
            if has_generator(node):
                varies = kind == "steady" and not self._is_steady(function, node)
                self._kinds[_handle(path, node)] = "varying" if varies else kind
            once = node.op in node.library or node.op.endswith("PartitionedCall")
            inner = "varying" if kind == "steady" and not once else kind
            for callee in map(node.library.__getitem__, node.callees):
                if "Dataset" in node.op:
                    self._find(callee, [DATASETS], "restarting")
                else:
                    self._find(callee, [*path, node.name], inner)

    def _is_steady(self, function: Function, node: Node) -> bool:
        """Tells whether the op draws equally many numbers each time."""
        if node.op.endswith("CandidateSampler"):
            return True
        if node.op in ("Multinomial", "RandomShuffle"):
            return self._fixed_shapes
        return function.producer(node.inputs[0], "Const") is not None

    def start(self) -> resources.Heap:
        """Returns their states for a run. A loop can only carry those that exist."""
        states: dict[str, Array] = {"restarting": _START}
        if set(self._kinds.values()) - set(states):
            before, step, run = self._turns.take()
            zero, other = philox.ZERO, (step << 24) + run
            states["steady"] = jnp.stack([zero, zero, before, other, zero])
            states["varying"] = jnp.stack([zero, zero, zero, other, before])
        return {handle: states[kind] for handle, kind in self._kinds.items()}


def _of_datasets() -> resources.Heap:
    states = resources.current().items()
    return {h: x for h, x in states if str(h.name).startswith(f"{DATASETS} > ")}


@contextlib.contextmanager
def iteration() -> Iterator[None]:
    """Leaves the generators of datasets' functions as they were, for the next one."""
    before = _of_datasets()
    yield
    resources.current().update(before)


def with_own_generators(elements: Iterator[Any]) -> Iterator[Any]:
    """Yields the elements, made with generators that no other iterator advances."""
    own: resources.Heap = {}
    while True:
        with iteration():
            resources.current().update(own)
            element, own = next(elements, None), _of_datasets()
        if element is None:
            return
        yield element


def stream(
    node: Node, seeds: Sequence[jax.Array], count: Size, times: int = 1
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
        return distributions.scrambled(seeds[0])
    key, counter, algorithm = seeds
    require_philox(algorithm)
    return philox.Stream(philox.split(key[0]), philox.split(counter[0], counter[1]))


def require_philox(algorithm: Tensor) -> None:
    """Fails on ThreeFry, as TensorFlow does outside of XLA."""
    known = tensors.known(algorithm)
    name = to_jax(algorithm) if known is None else known
    effects.check((name == PHILOX) | (name == _AUTOMATIC), "Unsupported algorithm id")


def _advance(node: Node, count: Size, times: int) -> philox.Stream:
    handle = _handle(resources.path(), node)
    state = to_jax(resources.current().get(handle, _START))
    *used, skipped, to_seed, to_seed2 = state
    blocks = philox.product(tensors.scalar(count, np.uint32), times)
    resources.write(handle, jnp.stack([*philox.add(used, blocks), *state[2:]]))
    if tensors.is_symbolic(count) or count * times >= 2**32:
        to_seed2 += skipped
    else:
        used = list(philox.add(used, philox.product(skipped, int(count * times))))
    (a, b), (c, d) = (philox.split(np.int64(node[name])) for name in ("seed", "seed2"))
    return philox.Stream([a, b + to_seed], [*used, c, d + to_seed2])
