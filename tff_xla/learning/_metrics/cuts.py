"""Goes from a metric back to its sums over the examples, and writes its `Program`."""

import functools
import math

import jax

from tff_xla.learning._metrics import dependence, graphs, moments, sizes
from tff_xla.learning._metrics.dependence import Dependence, Form
from tff_xla.learning._metrics.graphs import Node, Path, Value
from tff_xla.learning._metrics.programs import Program, Read, Tap
from tff_xla.learning._metrics.totals import Parts, wide

# A minimum is the negated maximum of the negated numbers.
_SIGNS = {
    **dict.fromkeys(["reduce_max", "reduce_or", "scatter-max"], 1),
    **dict.fromkeys(["reduce_min", "reduce_and", "scatter-min"], -1),
}


class InexactError(Exception):
    """A metric is no function of sums and extremes. The message says why."""


def program(metric: Value, facts: Dependence) -> Program:
    """Returns the program of a metric, or raises an `InexactError`."""
    cut = _Cut(facts)
    cut.pooled(metric, ())
    return cut.program


def mean_of_rows(metric: Value, facts: Dependence) -> Program:
    """Likewise for rows that hold a statistic, such as `losses * w / w.mean()`."""
    cut, varying = _Cut(facts), [metric.shape[i] for i in metric.varying_axes]
    if varying != facts.sizes.rows[:1]:
        raise InexactError(facts[metric].cause)
    try:
        total = moments.Expansion(cut).summed(metric, ())
    except moments.NotPolynomialError:
        raise InexactError(facts[metric].cause) from None
    cut.program.step(lambda parts, x: x / parts.count, 0, total)
    return cut.program


class _Cut:
    def __init__(self, facts: Dependence) -> None:
        self.program, self.facts = Program(), facts
        self._steps: dict[Value, int] = {}

    def pooled(self, value: Value, path: Path) -> int:
        """Returns the step that gives a value as if all examples were one batch."""
        if value not in self._steps:
            self._steps[value] = self._pooled(value, path)
        return self._steps[value]

    def _pooled(self, value: Value, path: Path) -> int:
        fact, known, node = self.facts[value], self.facts.sizes, value.node
        if value.varying_axes or not sizes.is_real(value):
            raise InexactError(fact.cause or "its sums have no fixed shape and type")
        fixed = value in known.fixed and value not in known.by_length
        if fixed and node is None:
            self.program.constants[path] = (value.known or ())[0]
            return self.program.step(functools.partial(_constant, known.laws[value]), 0)
        optional = node and node.name in graphs.OPTIONAL
        if fact.form <= Form.MEAN and not fixed and not optional:
            return self._mean(value, path, fact.degree)
        if node is None:
            raise InexactError(fact.cause)
        if any(x.example_axes for x in node.inputs):
            return self._reduction(value, node, path)
        if _varies_inside(node):
            raise InexactError(dependence.SIZE)
        operands = [
            self.pooled(x, graphs.step(path, node, i))
            for i, x in enumerate(node.inputs)
        ]
        return self.program.replay(value, node, operands)

    def _mean(self, value: Value, path: Path, degree: int) -> int:
        self._read_source(value, path)

        def read(read: Read, rows: jax.Array) -> jax.Array:
            return read(path) * rows ** (1 - degree)

        total = self.program.sum(Tap(value.shape, read))
        return self.program.step(lambda p, x: x / p.count ** (1 - degree), 0, total)

    def _reduction(self, value: Value, node: Node, path: Path) -> int:
        facts = [self.facts[x] for x in node.inputs]
        if node.name in _SIGNS and all(x.at_most(Form.ROWS) for x in facts):
            self._read_source(value, path)
            sign = _SIGNS[node.name]
            tap = Tap(value.shape, lambda read, _: sign * read(path))
            return self.program.step(lambda x: sign * x, self.program.maximum(tap))
        try:
            return moments.total(self, node, path)
        except moments.NotPolynomialError:
            raise InexactError(self.facts[value].cause) from None

    def _read_source(self, value: Value, path: Path) -> None:
        size = math.prod(value.shape)
        self.program.paths[path] = functools.partial(_source_of_size, size)


def _source_of_size(size: int, value: Value) -> Value:
    value = graphs.source(value)
    if math.prod(value.shape) != size:
        raise graphs.MismatchError
    return value


def _constant(law: sizes.Law, parts: Parts) -> jax.Array:
    return sizes.Law(wide(law.factor), law.power, wide(law.offset)).at(parts.count)


def _varies_inside(node: Node) -> bool:
    """Tells whether the code in a branch or a loop has a size of the batch in it."""
    for graph in node.inner:
        values = [*graph.outputs, *(x for inner in graph.nodes for x in inner.inputs)]
        for x in values:
            if x.varying_axes or (sizes.readable(x) and not sizes.same(x.known or ())):
                return True
        if any(map(_varies_inside, graph.nodes)):
            return True
    return False
