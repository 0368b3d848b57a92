"""The pass: it carries each example's weight along, and replaces the norms and sums."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.passes import patterns
from tff_xla._src.passes.clipping import factors, products, uses
from tff_xla._src.passes.clipping.factors import Factors, Weights
from tff_xla._src.passes.graph import Graph, Node, Value
from tff_xla._src.passes.pipeline import GraphPass, standard_promotion

_FIELDS = len(Factors._fields)


@dataclasses.dataclass
class _Layer:
    """Rewrites what is made of one product, as `Graph.expand` reaches each node."""

    graph: Graph
    product: products.Product
    forms: dict[Value, uses.Form]
    factors: list[Value] = dataclasses.field(default_factory=list)
    weights: dict[Value, list[Value]] = dataclasses.field(default_factory=dict)

    def nodes(self) -> list[Node]:
        made = (x.node for x in self.forms if x is not self.product.value)
        return [self.product.node, *filter(None, made)]

    def visit(self, node: Node) -> Callable[..., jax.Array] | None:
        """Notes the weights after a node. Only a norm or a sum gets a substitute."""
        if node is self.product.node:
            self._measure(node)
            return None
        form, (x, *_) = self.forms[node.output], uses.stored(node, self.forms)
        if form.weighted_by is not node:
            weights = self.weights[x]
        elif node.name == "select_n":
            weights = self._selected(node, form.axis)
        else:
            weights = self._scaled(node, x)
        if form.kind not in (uses.Kind.NORMS, uses.Kind.SUM):
            self.weights[node.output] = weights
            return None
        node.read([*self.factors, *weights])
        precision = self.product.node.params["precision"]
        return functools.partial(_result, form, node.output.shape, precision)

    def _measure(self, node: Node) -> None:
        def measure(a: jax.Array, b: jax.Array) -> tuple[Factors, Weights]:
            return factors.measured(*self.product.factors(a, b))

        values = self.graph.insert(node, measure, node.inputs)
        self.factors = values[:_FIELDS]
        self.weights[self.product.value] = values[_FIELDS:]

    def _scaled(self, node: Node, x: Value) -> list[Value]:
        axis = 0 if node.name == "dot_general" else self.forms[x].axis
        numbers = uses.for_each_example(patterns.other(node, x), axis)
        assert numbers
        combine = jnp.divide if node.name == "div" else jnp.multiply
        kept, scale = self.weights[x]
        [scale] = self.graph.insert(
            node, lambda s, n: combine(s, n.ravel()), [scale, numbers]
        )
        return [kept, scale]

    def _selected(self, node: Node, axis: int) -> list[Value]:
        which = uses.for_each_example(node.inputs[0], axis)
        assert which
        own = uses.stored(node, self.forms)
        zeros = [x not in own for x in node.inputs[1:]]

        def select(which: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            which, chosen = jnp.broadcast_to(which.ravel(), arrays[0].shape), []
            for field in arrays[::2], arrays[1::2]:
                given, zero = iter(field), jnp.zeros_like(field[0])
                cases = [zero if is_zero else next(given) for is_zero in zeros]
                chosen.append(lax.select_n(which, *cases))
            return chosen

        inputs = [which, *(field for x in own for field in self.weights[x])]
        return self.graph.insert(node, select, inputs)


def _result(form: uses.Form, shape: Any, precision: Any, *arrays: Any) -> jax.Array:
    given = Factors(*arrays[:_FIELDS]), Weights(*arrays[_FIELDS:])
    if form.kind is uses.Kind.NORMS:
        return factors.squared_norms(*given, precision).reshape(shape)

    def arrange(x: jax.Array) -> jax.Array:
        for move in form.moves:
            x = lax.reshape(lax.transpose(x, move.order), move.shape)
        return lax.reshape(x, shape)

    return factors.total(*given, precision, arrange)


def _rewrite(graph: Graph) -> None:
    layers: dict[Node, _Layer] = {}
    for node in graph.named(*products.NAMES):
        if (product := products.of(node)) and (forms := uses.forms(product)):
            layer = _Layer(graph, product, forms)
            if layers.keys().isdisjoint(layer.nodes()):
                layers |= dict.fromkeys(layer.nodes(), layer)
    if layers:
        names = {node.name for node in layers}
        with standard_promotion():
            graph.expand(lambda n: layers[n].visit(n) if n in layers else None, *names)


CLIPPING = GraphPass("clipping", _rewrite, products.is_large)
