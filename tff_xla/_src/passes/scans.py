"""Moves work on a recurrent layer's weights out of its `scan`.

In each step, the gradient of such a layer adds a product of a few rows to a whole
matrix, and multiplies by the transposed weights. Here the factors are stacked instead,
for one long product after the loop, and the weights are transposed once, before it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays
from tff_xla._src.passes import patterns
from tff_xla._src.passes.graph import Graph, Node, Value
from tff_xla._src.passes.pipeline import GraphPass

_MOST_STACKED = 2**22  # Elements. A scan may be there to save memory.
_MOVES = "reshape", "slice", "split", "squeeze", "transpose"


@dataclasses.dataclass(frozen=True)
class _Sum:
    """A carry that only adds up the results of `product`, or a part of them."""

    product: Node
    moves: list[tuple[core.JaxprEqn, int]]  # In order, with the output that is taken.

    def part_of(self, total: jax.Array) -> jax.Array:
        for eqn, output in self.moves:
            total = jaxprs.bind(eqn, [total])[output]
        return total


def rearranged(
    matters: Callable[[core.JaxprEqn], bool], node: Node
) -> Callable[..., Arrays] | None:
    """Returns a faster form of a `scan` that has a product which `matters`, if any."""
    if not any(map(matters, jaxprs.nested(eqn := node.eqn))):
        return None
    graph = Graph(eqn.params["jaxpr"], [None] * len(eqn.invars))
    consts, carries, _ = jaxprs.scan_operands(eqn, graph.inputs)
    length, results = eqn.params["length"], graph.result.inputs
    found = {i: _sum(carry, results[i], length) for i, carry in enumerate(carries)}
    sums = {i: each for i, each in found.items() if each}
    turned = [node for node in graph.nodes if _is_transposed(node, consts)]
    if length < 2 or not (sums or turned):
        return None
    return functools.partial(_scan, eqn, graph, sums, turned)


def _sum(carry: Value, result: Value, length: int) -> _Sum | None:
    add = carry.only_user("add", "add_any")
    if not add or add.output is not result or len(result.users) > 1:
        return None
    value = patterns.other(add, carry)
    moves: list[tuple[core.JaxprEqn, int]] = []
    if value.shape != carry.shape:
        return None
    while (node := value.made_by(*_MOVES)) and len(value.users) == 1:
        moves.insert(0, (node.eqn, node.outputs.index(value)))
        value = node.inputs[0]
    if not (product := value.made_by("dot_general")):
        return None
    stacked = sum(factor.aval.size for factor in product.inputs)
    pays = stacked <= value.aval.size and stacked * length <= _MOST_STACKED
    return _Sum(product, moves) if pays else None


def _is_transposed(node: Node, consts: list[Value]) -> bool:
    if node.removed or node.name != "dot_general" or node.inputs[1] not in consts:
        return False
    (_, right), (_, batch) = node.params["dimension_numbers"]
    return len(node.inputs[1].shape) == 2 and tuple(right) == (1,) and not batch


def _scan(
    eqn: core.JaxprEqn,
    graph: Graph,
    sums: dict[int, _Sum],
    turned: list[Node],
    *args: jax.Array,
) -> Arrays:
    consts, initial, scanned = jaxprs.scan_operands(eqn, args)
    products = list(dict.fromkeys(each.product for each in sums.values()))
    factors = list(dict.fromkeys(x for node in products for x in node.inputs))
    places = {node: list(map(factors.index, node.inputs)) for node in products}
    kept = [i for i in range(len(initial)) if i not in sums]
    results = graph.result.inputs
    graph.result.read([*(results[i] for i in kept), *factors, *results[len(initial) :]])
    for node in turned:
        if not node.removed:
            _turn(node, consts[graph.inputs.index(node.inputs[1])].T)

    def step(carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        carried = dict(zip(kept, carry, strict=True))
        given = [*consts, *map(carried.get, range(len(initial))), *xs]
        for value, array in zip(graph.inputs, given, strict=True):
            value.array = array
        outputs = graph.evaluate(jaxprs.bind)
        return outputs[: len(kept)], outputs[len(kept) :]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, [initial[i] for i in kept], scanned, **options)
    totals = {
        node: _over_steps(node, [ys[i] for i in places[node]]) for node in products
    }
    final = dict(zip(kept, carry, strict=True))
    final |= {i: initial[i] + s.part_of(totals[s.product]) for i, s in sums.items()}
    return [*(final[i] for i in range(len(initial))), *ys[len(factors) :]]


def _turn(node: Node, transposed: jax.Array) -> None:
    (left, _), batch = node.params["dimension_numbers"]

    def run(*factors: jax.Array) -> Arrays:
        return jaxprs.bind(node.eqn, factors, dimension_numbers=((left, (0,)), batch))

    weights = Value(jax.typeof(transposed), array=transposed)
    node.replace("turned", run, [node.inputs[0], weights])


def _over_steps(product: Node, stacks: Sequence[jax.Array]) -> jax.Array:
    """Also sums over the stacks' first axis."""
    numbers: Any = jax.tree.map(lambda a: a + 1, product.params["dimension_numbers"])
    (left, right), batch = numbers
    numbers = ((0, *left), (0, *right)), batch
    return jaxprs.bind(product.eqn, stacks, dimension_numbers=numbers)[0]


def _rearrange_all(graph: Graph) -> None:
    graph.expand(functools.partial(rearranged, _is_named("dot_general")), "scan")


def _is_named(name: str) -> Callable[[core.JaxprEqn], bool]:
    return lambda eqn: eqn.primitive.name == name


FOR_ACCELERATOR = GraphPass("scans", _rearrange_all, _is_named("scan"))
