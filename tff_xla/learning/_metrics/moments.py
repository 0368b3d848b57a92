"""Sums whose terms hold a statistic of the batch, as those of a variance do.

`sum((y - mean) ** 2)` is `sum(y * y) - 2 * mean * sum(y) + mean**2 * n`, whose sums
need no mean. So a polynomial in such statistics is multiplied out. In float64 that
costs nothing of the precision that float32 data have.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla.learning._metrics import graphs, sizes
from tff_xla.learning._metrics.dependence import Dependence, Form
from tff_xla.learning._metrics.graphs import Node, Path, Value
from tff_xla.learning._metrics.programs import Program, Read, Tap
from tff_xla.learning._metrics.totals import wide

_MOST_TERMS = 256
_ROUNDING = 1e-14  # A sum that is this small a part of its terms is 0, and not below.


class NotPolynomialError(Exception):
    """The statistic enters in another way, as in `abs(y - mean)`."""


class Cut(Protocol):
    program: Program
    facts: Dependence

    def pooled(self, value: Value, path: Path) -> int: ...


class Term(NamedTuple):
    """A factor that is known at the end, times one that each batch knows.

    Both broadcast to the value that the term is a part of.
    """

    pooled: int  # A step of the program.
    rows: Any  # A function of a `Read`.


def total(cut: Cut, node: Node, path: Path) -> int:
    """Returns the step that gives the result of a sum or a product of matrices."""
    expansion = Expansion(cut)
    if node.name == "dot_general":
        return expansion.contracted(node, path)
    if node.name != "reduce_sum":
        raise NotPolynomialError
    kept = expansion.summed(node.inputs[0], graphs.step(path, node, 0))
    axes = node.params["axes"]
    return cut.program.step(lambda x: x.sum(axes), kept)


class Expansion:
    """Adds the steps of one sum to the program of a cut."""

    def __init__(self, cut: Cut) -> None:
        self._cut, self._program = cut, cut.program
        self._one = self._program.step(lambda: wide(1))

    def summed(self, value: Value, path: Path) -> int:
        """Sums over the axes that vary, and keeps them with the size 1."""
        node, axes = value.node, value.varying_axes
        if node and node.name == "reduce_sum":  # As in `x.sum(-1).sum()`.
            inner = self.summed(node.inputs[0], graphs.step(path, node, 0))
            others = node.params["axes"]
            return self._program.step(lambda x: x.sum(others), inner)
        if node and node.name == "div" and not node.inputs[1].example_axes:
            above, below = (graphs.step(path, node, i) for i in (0, 1))
            inner = self.summed(node.inputs[0], above)
            divisor = self._cut.pooled(node.inputs[1], below)
            return self._program.step(jnp.divide, inner, divisor)
        ones, steps = self._ones(value, path), []
        for pooled, rows in self._terms(value, path):
            fn = functools.partial(_sum, ones, rows, axes)
            steps += [pooled, self._program.sum(Tap(_collapsed(value), fn))]
        return self._program.step(_sum_of_products, *steps)

    def contracted(self, node: Node, path: Path) -> int:
        """Multiplies two matrices along the axis of examples, as `jnp.cov` does."""
        numbers, steps = node.params["dimension_numbers"], []
        if [x.varying_axes for x in node.inputs] != list(map(tuple, numbers[0])):
            raise NotPolynomialError
        sides = [(x, graphs.step(path, node, i)) for i, x in enumerate(node.inputs)]
        ones = [self._ones(*side) for side in sides]
        shapes = list(map(_collapsed, node.inputs))

        def factor(*pooled: jax.Array) -> jax.Array:
            a, b = map(jnp.broadcast_to, pooled, shapes)
            return lax.dot_general(a, b, numbers)

        def product(rows: tuple[Any, ...], read: Read, _: jax.Array) -> jax.Array:
            a, b = (x(read) * y(read) for x, y in zip(ones, rows, strict=True))
            return lax.dot_general(a, b, numbers)

        for a, b in itertools.product(*(self._terms(*side) for side in sides)):
            tap = Tap(node.outputs[0].shape, functools.partial(product, (a[1], b[1])))
            steps += [self._program.step(factor, a[0], b[0]), self._program.sum(tap)]
        return self._program.step(_sum_of_products, *steps)

    def _ones(self, value: Value, path: Path) -> Any:
        rows = self._rows(value, path)
        return lambda read: jnp.ones_like(rows(read))

    def _rows(self, value: Value, path: Path) -> Any:
        if not sizes.is_real(value) or len(value.example_axes) != 1:
            raise NotPolynomialError
        self._program.paths[path] = functools.partial(_of_rank, len(value.shape))
        return lambda read: read(path)

    def _terms(self, value: Value, path: Path) -> list[Term]:
        if not value.example_axes:
            return [Term(self._cut.pooled(value, path), _unit)]
        if self._cut.facts[value].at_most(Form.ROWS):
            return [Term(self._one, self._rows(value, path))]
        if (node := value.node) is None or not node.inputs:
            raise NotPolynomialError

        def operand(i: int) -> list[Term]:
            return self._terms(node.inputs[i], graphs.step(path, node, i))

        first, step = node.inputs[0], self._program.step
        match node.name:
            case "add":
                return operand(0) + operand(1)
            case "sub":
                return operand(0) + self._negated(operand(1))
            case "neg":
                return self._negated(operand(0))
            case "mul":
                return self._product(operand(0), operand(1))
            case "square" | "integer_pow" if node.params.get("y", 2) > 0:
                powers = [operand(0)] * node.params.get("y", 2)
                return functools.reduce(self._product, powers)
            case "div" if _is_float(value) and len(below := operand(1)) == 1:
                [(pooled, rows)] = below
                inverse = Term(step(jnp.reciprocal, pooled), lambda x: 1 / rows(x))
                return self._product(operand(0), [inverse])
            case "convert_element_type" | "copy" | "stop_gradient" if _is_float(value):
                return operand(0)
            case "broadcast_in_dim" if not first.example_axes:
                axes, shape = node.params["broadcast_dimensions"], _collapsed(value)
                wider = functools.partial(_broadcast, shape, axes)
                return [Term(step(wider, self._cut.pooled(first, path)), _unit)]
            case "transpose":
                order = node.params["permutation"]
                turn = functools.partial(_transposed, order)
                return [
                    Term(step(turn, a), functools.partial(_after, turn, b))
                    for a, b in operand(0)
                ]
            case "select_n" if self._cut.facts[first].at_most(Form.ROWS):
                which = self._rows(first, graphs.step(path, node, 0))
                return [
                    Term(pooled, functools.partial(_chosen, which, i, rows))
                    for i in range(len(node.inputs) - 1)
                    for pooled, rows in operand(i + 1)
                ]
        raise NotPolynomialError

    def _negated(self, terms: list[Term]) -> list[Term]:
        return [Term(self._program.step(jnp.negative, a), b) for a, b in terms]

    def _product(self, left: list[Term], right: list[Term]) -> list[Term]:
        if len(left) * len(right) > _MOST_TERMS:
            raise NotPolynomialError
        return [
            Term(
                self._program.step(jnp.multiply, a.pooled, b.pooled),
                functools.partial(_times, a.rows, b.rows),
            )
            for a, b in itertools.product(left, right)
        ]


def _unit(read: Read) -> jax.Array:
    return wide(1)


def _times(a: Any, b: Any, read: Read) -> jax.Array:
    return a(read) * b(read)


def _after(fn: Any, rows: Any, read: Read) -> jax.Array:
    return fn(rows(read))


def _chosen(which: Any, case: int, rows: Any, read: Read) -> jax.Array:
    return jnp.where(which(read) == case, rows(read), 0)


def _transposed(order: tuple[int, ...], x: jax.Array) -> jax.Array:
    return x.transpose(order) if x.ndim else x


def _broadcast(shape: tuple[int, ...], axes: tuple[int, ...], x: jax.Array) -> Any:
    return lax.broadcast_in_dim(x, shape, axes)


def _sum(ones: Any, rows: Any, axes: tuple[int, ...], read: Read, _: Any) -> jax.Array:
    return _times(ones, rows, read).sum(axes)


def _sum_of_products(*factors: jax.Array) -> jax.Array:
    terms = jnp.stack(
        [math.prod(factors[i : i + 2]) for i in range(0, len(factors), 2)]
    )
    result = terms.sum(0)
    return jnp.where(abs(result) < _ROUNDING * abs(terms).sum(0), 0, result)


def _collapsed(value: Value) -> tuple[int, ...]:
    return tuple(1 if i in value.varying_axes else n for i, n in enumerate(value.shape))


def _of_rank(rank: int, value: Value) -> Value:
    if len(value.shape) != rank:
        raise graphs.MismatchError
    return value


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)
