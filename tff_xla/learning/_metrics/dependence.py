"""Finds how each value of a graph depends on the examples of the batch."""

import dataclasses
import enum
from collections.abc import Collection, Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from tff_xla.learning._metrics import graphs, sizes
from tff_xla.learning._metrics.graphs import Graph, Node, Value


class Form(enum.IntEnum):
    """Up to `MEAN`, each is a special case of the next."""

    ZERO = enum.auto()
    CONSTANT = enum.auto()  # No example has a part in it, but weights may.
    ROWS = enum.auto()  # Each row is a function of one example.
    MEAN = enum.auto()  # A mean over the examples, or rows to which one was added.
    POSITION = enum.auto()  # The examples' places in the batch, as in `arange(n)`.
    MIXED = enum.auto()  # Anything else.


@dataclasses.dataclass(frozen=True)
class Fact:
    """A value is one of this form, times `n**degree`. So a sum has the degree 1."""

    form: Form
    degree: int = 0
    cause: str = dataclasses.field(default="", compare=False)  # Of being mixed.

    def at_most(self, form: Form) -> bool:
        return self.form <= form and self.degree == 0


STATISTIC = "it uses a statistic of the whole batch for each example"
PAIRS = "it pairs the examples of a batch"
ORDER = "it depends on the order of the examples"
SIZE = "it depends on the size of the batch"
ROWS, CONSTANT = Fact(Form.ROWS), Fact(Form.CONSTANT)

# Primitives that are linear in some of their operands, and which those are.
_LINEAR = {
    **dict.fromkeys(
        graphs.OPTIONAL
        | {"add", "add_any", "concatenate", "cumsum", "name", "neg", "pad"}
        | {"reduce_sum", "rev", "sharding_constraint", "slice", "split", "stack"}
        | {"stop_gradient", "sub", "tile", "transpose", "unstack"},
        slice(None),
    ),
    **dict.fromkeys(["dynamic_slice", "gather"], slice(1)),
    **dict.fromkeys(["scatter", "scatter-add"], slice(0, 3, 2)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}
# The parameters that name the axes along which a primitive moves or combines numbers.
_ALONG = {
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis"),
    "rev": "dimensions",
    "sort": "dimension",
}
_ON_MATRICES = {"fft", "geqrf", "lu", "qr", "svd"}
# What JAX does to `arange(n)` on its way to being an index.
_INDEXING = graphs.OPTIONAL | {"add", "concatenate", "lt", "mul", "select_n", "stack"}


def mixed(cause: str) -> Fact:
    return Fact(Form.MIXED, 0, cause)


def across(node: Node) -> str:
    """Returns the cause for a node that mixes examples."""
    return f"it applies `{node.name}` across the examples of a batch"


def clearest(causes: Iterable[str]) -> str:
    """Returns the cause that tells a user most."""
    ranks = {"": 0, SIZE: 1, STATISTIC: 2, ORDER: 3, PAIRS: 5}
    return max(causes, key=lambda cause: ranks.get(cause, 4))


class Dependence:
    """The `Fact` of each value in a graph whose inputs are weights and a batch.

    Args:
        graph: The graph.
        rows: The number of examples in each of its traces.
        given: Values whose means over the batch are to count as constants.
    """

    def __init__(
        self, graph: Graph, rows: Sequence[int], given: Iterable[Value]
    ) -> None:
        self.sizes = sizes.Sizes(rows)
        self._facts: dict[Value, Fact] = {}
        inputs = [ROWS if x.example_axes else CONSTANT for x in graph.inputs]
        self._run(graph, inputs, given)

    def __getitem__(self, value: Value) -> Fact:
        if value not in self._facts:
            self._facts[value] = self._of_constant(value)
        return self._facts[value]

    def _run(
        self, graph: Graph, inputs: Sequence[Fact], given: Iterable[Value] = ()
    ) -> list[Fact]:
        """Returns the facts of the outputs."""
        self._facts.update(zip(graph.inputs, inputs, strict=True))
        kept = graphs.ancestors(graph, given)
        for node in graph.nodes:
            facts = [self[x] for x in node.inputs]
            if self.sizes.add(node):
                results = list(map(self._of_size, node.outputs))
            elif node.inner:
                results = self._of_control_flow(node, facts, kept)
            else:
                results = [_of_node(node, facts)] * len(node.outputs)
            for value, fact in zip(node.outputs, results, strict=True):
                if value.example_axes:
                    fact = self._with_rows(value, fact)
                elif value in kept and fact == Fact(Form.MEAN):
                    fact = CONSTANT
                self._facts[value] = fact
        return [self[x] for x in graph.outputs]

    def _with_rows(self, value: Value, fact: Fact) -> Fact:
        if fact.form == Form.MIXED and fact.cause:
            return fact
        if len(value.example_axes) > 1:
            return mixed(PAIRS)
        [axis], rows = value.example_axes, self.sizes.rows
        each = {
            divmod(x.shape[axis], n) for x, n in zip(value.avals, rows, strict=False)
        }
        if len(each) > 1 or each.pop()[1]:
            return mixed("it takes a part of the batch")
        if fact.form == Form.MIXED:
            return mixed(STATISTIC)
        return Fact(Form.ROWS, fact.degree) if fact.form == Form.CONSTANT else fact

    def _of_constant(self, value: Value) -> Fact:
        if not sizes.readable(value):
            return ROWS if value.example_axes else CONSTANT
        first = np.asarray((value.known or ())[0])
        if value.example_axes:
            rows = np.moveaxis(first, value.example_axes[0], -1)
            if (rows == np.arange(rows.shape[-1])).all():
                return Fact(Form.POSITION)
            if not (rows == rows[..., :1]).all():
                return mixed(ORDER)
            axis = value.example_axes[0]
            each = [np.take(x, 0, axis).sum() for x in value.known or ()]
            degree = sizes.degree(each[: len(self.sizes.rows)], self.sizes.rows)
            return mixed(SIZE) if degree is None else Fact(Form.ROWS, degree)
        if value.varying_axes:
            return CONSTANT
        if not self.sizes.add_constant(value):
            return mixed(SIZE)
        return self._of_size(value) if first.any() else Fact(Form.ZERO)

    def _of_size(self, value: Value) -> Fact:
        degree = self.sizes.degree(value)
        return mixed(SIZE) if degree is None else Fact(Form.CONSTANT, degree)

    def _of_control_flow(
        self, node: Node, facts: list[Fact], kept: Collection[Value]
    ) -> list[Fact]:
        def run(graph: Graph, inputs: list[Fact]) -> list[Fact]:
            pairs = zip(graph.outputs, node.outputs, strict=False)
            return self._run(graph, inputs, [x for x, outer in pairs if outer in kept])

        def decided_by(test: Fact, results: list[Fact]) -> list[Fact]:
            if not test.at_most(Form.ROWS):
                return [mixed(test.cause or across(node))] * len(results)
            return [_joined([x, Fact(test.form, x.degree)]) for x in results]

        *_, body = node.inner
        if node.name == "cond":
            branches = [run(graph, facts[1:]) for graph in node.inner]
            return decided_by(facts[0], list(map(_joined, zip(*branches, strict=True))))
        carried = _same_ranks(node.outputs, body.outputs)
        tests = node.params.get("cond_nconsts", 0)
        end = _same_ranks(node.inputs[tests:], body.inputs) + tests
        before, carry = facts[tests : end - carried], facts[end - carried : end]
        if node.params.get("length") != node.eqns[1].params.get("length"):
            # A loop over the examples, which is `lax.map` if it has nothing else.
            shared = any(x.example_axes for x in node.inputs[:end])
            alone = not (carry or shared) and all(x.at_most(Form.ROWS) for x in facts)
            return [ROWS if alone else mixed(across(node))] * len(node.outputs)
        while True:
            results = run(body, [*before, *carry, *facts[end:]])
            wider = list(map(_joined, zip(carry, results, strict=False)))
            if wider == carry:
                break
            carry = wider
        if node.name == "while":
            [test] = self._run(node.inner[0], [*facts[:tests], *carry])
            return decided_by(test, carry)
        return [*carry, *results[carried:]]


def _same_ranks(outer: list[Value], inner: list[Value]) -> int:
    """Counts a loop's values that are not scanned, and so have no axis more outside."""
    return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))


def _joined(facts: Sequence[Fact]) -> Fact:
    """Returns the fact of a sum of values, or of a choice among them."""
    worst = max(facts, key=lambda fact: fact.form)
    degrees = {fact.degree for fact in facts if fact.form != Form.ZERO}
    if worst.form == Form.MIXED or len(degrees) > 1:
        causes = (fact.cause for fact in facts)
        return mixed(SIZE if worst.form <= Form.ROWS else clearest(causes))
    return worst


def _of_node(node: Node, facts: list[Fact]) -> Fact:
    """Returns the fact of a node's results. A mixed one may still lack its cause."""
    if causes := [fact.cause for fact in facts if fact.form == Form.MIXED]:
        return mixed(clearest([*causes, across(node) if _moves_rows(node) else ""]))
    has_rows = any(x.example_axes for x in node.outputs)
    if node.name == "iota" and node.params["dimension"] in node.outputs[0].example_axes:
        return Fact(Form.POSITION)
    picks = _picks_examples(node)
    if picks and facts[1].form != Form.POSITION:
        return mixed(across(node))
    if picks or node.name == "random_fold_in":  # As in `x[arange(n), labels]`.
        facts = [ROWS if fact.form == Form.POSITION else fact for fact in facts]
    elif any(fact.form == Form.POSITION for fact in facts):
        return _of_positions(node, facts)
    if has_rows or not any(x.example_axes for x in node.inputs):
        return mixed(across(node)) if _moves_rows(node) else _combined(node, facts)
    if node.name == "scatter-add":
        start, places, updates = facts
        added = _summed(
            _product([places, updates]) if places.degree == 0 else mixed("")
        )
        return _joined([start, added])
    if node.name in ("reduce_sum", "dot_general"):
        return _summed(_combined(node, facts))
    return mixed(STATISTIC if node.name.startswith("reduce_") else across(node))


def _summed(fact: Fact) -> Fact:
    if fact.form in (Form.ZERO, Form.MIXED):
        return fact if fact.cause or fact.form == Form.ZERO else mixed(STATISTIC)
    return Fact(Form.MEAN, fact.degree + 1)


def _combined(node: Node, facts: list[Fact]) -> Fact:
    """The rule for a node that keeps the examples apart."""
    floats = [
        sizes.is_real(x) and jnp.issubdtype(x.dtype, jnp.floating)
        for x in (*node.inputs[:1], *node.outputs[:1])
    ]
    if node.name in ("mul", "dot_general"):
        return _product(facts)
    if node.name == "div" and all(floats) and Form.ZERO < facts[1].form < Form.MEAN:
        return _product([facts[0], Fact(facts[1].form, -facts[1].degree)])
    if node.name == "sign" and facts[0].form <= Form.ROWS:  # As of a mean's gradient.
        return Fact(facts[0].form)
    rounds = node.name == "convert_element_type" and (
        floats == [True, False] or node.outputs[0].dtype == bool
    )
    if node.name in _LINEAR and not rounds:
        linear = range(len(facts))[_LINEAR[node.name]]
        others = [fact for i, fact in enumerate(facts) if i not in linear]
        return _product([_joined([facts[i] for i in linear]), _any_function(others)])
    return _any_function(facts)


def _any_function(facts: list[Fact]) -> Fact:
    if all(fact.at_most(Form.ROWS) for fact in facts):
        return Fact(max([Form.CONSTANT, *(fact.form for fact in facts)]))
    return mixed("")


def _product(facts: list[Fact]) -> Fact:
    low, high = sorted(facts, key=lambda fact: fact.form)
    if high.form == Form.MIXED or (high.form == Form.MEAN and low.form > Form.CONSTANT):
        return mixed(high.cause)
    return low if low.form == Form.ZERO else Fact(high.form, low.degree + high.degree)


def _of_positions(node: Node, facts: list[Fact]) -> Fact:
    shifted = node.name == "add" and CONSTANT in facts
    if node.name in _INDEXING and not shifted:
        return Fact(Form.POSITION)
    return mixed(ORDER)


def _picks_examples(node: Node) -> bool:
    """Tells whether a gather or a scatter has indices for the axis of examples."""
    if node.name != "gather" and not node.name.startswith("scatter"):
        return False
    numbers, axes = node.params["dimension_numbers"], node.inputs[0].example_axes
    if node.name == "gather":
        return any(
            a in numbers.start_index_map and not _is_whole(node, a) for a in axes
        )
    indexed = set(numbers.scatter_dims_to_operand_dims)
    return not indexed.intersection(numbers.inserted_window_dims).isdisjoint(axes)


def _is_whole(node: Node, axis: int) -> bool:
    return node.params["slice_sizes"][axis] == node.inputs[0].shape[axis]


def _moves_rows(node: Node) -> bool:
    """Tells whether a node that keeps the axis of examples works along it."""
    if not node.inputs or not (axes := set(node.inputs[0].example_axes)):
        return False
    if node.name in _ALONG:
        return not axes.isdisjoint(np.ravel(node.params[_ALONG[node.name]]))
    if node.name == "dynamic_slice":
        return not all(_is_whole(node, axis) for axis in axes)
    if node.name == "conv_general_dilated":
        return axes != {node.params["dimension_numbers"].lhs_spec[0]}
    if node.name.startswith("reduce_window"):
        return any(node.params["window_dimensions"][axis] > 1 for axis in axes)
    if node.name in _ON_MATRICES:
        trailing = len(node.params["fft_lengths"]) if node.name == "fft" else 2
        return max(axes) >= len(node.inputs[0].shape) - trailing
    return False
