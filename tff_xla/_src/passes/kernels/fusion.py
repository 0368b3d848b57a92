"""Gathers elementwise operations, sums and maxima into calls of one kernel.

XLA gives each of its loops one result, and reduces with one lane of a vector. So a
normalisation or a step of Adam reads its arrays many times, and each loop is compiled.

Here a *root* is a value that must be stored: another kind of node reads it, or it is
broadcast, or it is a reduction. All other values are computed on the way, in each loop
that needs them. Roots share a loop if they read the same array and have the same
*depth*, which is the length of the longest chain of loops and other nodes before them.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from tff_xla._src.base.types import Aval
from tff_xla._src.passes import thresholds
from tff_xla._src.passes.graph import Graph, Node, Shape, Value
from tff_xla._src.passes.kernels import instructions, loops, views
from tff_xla._src.passes.kernels.instructions import Apply, Op, Term
from tff_xla._src.passes.kernels.loops import Loop, Operand

_REDUCTIONS = "reduce_max", "reduce_sum"
_MOVES = "broadcast_in_dim", "reshape", "rev", "slice", "split", "squeeze", "transpose"
_SLOW = "div", "exp", "logistic", "rsqrt", "sqrt", "tanh"
_MOST_READS, _MOST_OPERATIONS = 2, 16
_CACHED = 2**21  # The elements of an array that stays in a cache.
_SCALAR_DEPTH = 2**-20  # So Adam's arithmetic on its count holds no root back.
_LONGEST_CHAIN = 48  # Bounds the recursion over a term.
_LAST_BUT_LOOPS = 2.0**30

Depths = dict[Node | None, float]  # An input has no node.


@dataclasses.dataclass
class _Formula:
    """How a loop computes a node's elements, or those that the node reduces."""

    term: Term
    operands: dict[Operand, None]
    nodes: dict[Node, None]

    def is_costly(self, size: int) -> bool:
        """Tells whether storing it is faster than computing it again."""
        reads = sum(not x.is_repeated for x in self.operands)
        if reads > _MOST_READS or len(self.nodes) > _MOST_OPERATIONS:
            return True
        masks = any(
            x.base.aval.dtype == np.bool_ and x.axes[0][1] for x in self.operands
        )
        return size <= _CACHED and (masks or any(n.name in _SLOW for n in self.nodes))


def _rule(node: Node) -> Callable[..., Term] | None:
    if node.name in _REDUCTIONS:
        aval = node.inputs[0].aval
        takes = aval.dtype == np.float32 and aval.size > 1
        return (lambda x: x) if takes else None
    rule = instructions.rule(node)
    return rule if rule and node.output.aval.size > 1 else None


def _rules(graph: Graph) -> dict[Node, Callable[..., Term]]:
    rules = {n: rule for n in graph.nodes if not n.removed and (rule := _rule(n))}
    largest = max((node.output.aval.size for node in rules), default=0)
    if largest >= thresholds.FEWEST_ALL_FUSED:
        return rules
    # While arrays stay in a cache, XLA's compiled arithmetic beats our interpreted one.
    # So we take only reductions and the new state, with what serves them alone.
    taken = {n for n in rules if loops.reduces(n) and thresholds.is_large(n.eqn)}
    # In a small step, as of a recurrent layer, calls cost more than fusing saves.
    if largest >= thresholds.FEWEST_FUSED:
        taken.add(graph.result)
    for node in reversed(rules):
        if taken.issuperset(node.output.users) and not loops.reduces(node):
            taken.add(node)
    return {node: rule for node, rule in rules.items() if node in taken}


def _operand(value: Value, shape: Shape) -> Operand:
    view = views.of(value, repeats=True)
    sizes = zip(value.shape, view.strides, strict=True)
    strides = [stride if size > 1 else 0 for size, stride in sizes] or [0] * len(shape)
    return Operand(view.base, view.offset, loops.merged(shape, strides))


def _one_division(quotient: Term, divisor: Term) -> Term | None:
    """Adam's `m / c / d` is `m / (c * d)`, as in XLA, since divisions are slow."""
    if not (isinstance(quotient, Apply) and loops.is_scalar(quotient.args[1])):
        return None
    x, scalar = quotient.args
    return Apply(Op.DIVIDE, (x, Apply(Op.MULTIPLY, (scalar, divisor))))


class _Grouping:
    """One division of some nodes into loops."""

    def __init__(self, graph: Graph, rules: dict[Node, Callable[..., Term]]) -> None:
        self._graph, self._rules = graph, rules
        self._nodes = [node for node in graph.nodes if not node.removed]
        self._operands: dict[Node, list[Operand]] = {}
        self._stored: set[Value] = set()
        self._wanted: set[Value] = set()  # What is read outside of its own loop.
        self._find_roots()
        self.depths: Depths = {None: 0}
        self.formulas: dict[Node, _Formula] = {}
        last_effect = 0.0
        for node in self._nodes:
            if node in rules:
                self._add(node)
                continue
            depths = [self.depths[x.node] for x in node.inputs]
            before = max([*depths, last_effect * bool(node.eqn.effects)])
            scalars = not any(getattr(x.aval, "shape", ()) for x in node.outputs)
            self.depths[node] = before + (_SCALAR_DEPTH if scalars else 1)
            last_effect = self.depths[node] if node.eqn.effects else last_effect
        self.groups = self._grouped()

    def _is_aligned(self, x: Operand) -> bool:
        """Tells whether the loop that reads it could compute it too."""
        node = x.base.node
        return node in self._rules and not loops.reduces(node) and x.is_whole

    def _find_roots(self) -> None:
        """Also leaves to XLA the truth values that must be stored."""
        results = set(self._graph.result.inputs)
        chains = collections.Counter[Value]()  # The truth values that follow in a row.
        for node in reversed(self._nodes):
            needed = any(x in self._stored or x in results for x in node.outputs)
            if node in self._rules and needed and node.output.aval.dtype != np.float32:
                del self._rules[node]
            if node in self._rules:
                shape = (node.inputs if node.name in _REDUCTIONS else node.outputs)[
                    0
                ].shape
                self._operands[node] = [_operand(x, shape) for x in node.inputs]
                is_truth = node.output.aval.dtype == np.bool_
                chain = chains[node.output] + 1 if is_truth else 0
                for x in self._operands[node]:
                    chains[x.base] = max(chains[x.base], chain)
                    if chain > _LONGEST_CHAIN or not self._is_aligned(x):
                        self._stored.add(x.base)
            elif needed or node.name not in _MOVES:
                self._stored.update(node.inputs)
                self._wanted.update(node.inputs)
        self._stored |= results

    def _add(self, node: Node) -> None:
        formula, terms = _Formula(None, {}, {node: None}), list[Term]()
        for x in self._operands[node]:
            if x.base.literal and not x.base.shape:
                terms.append(instructions.constant(x.base.array, x.base.aval.dtype))
            elif self._is_aligned(x) and x.base not in self._stored:
                inner = self.formulas[x.base.node]  # type: ignore[index]
                terms.append(inner.term)
                formula.operands |= inner.operands
                formula.nodes |= inner.nodes
            else:
                terms.append(x)
                formula.operands[x] = None
        formula.term = self._rules[node](*terms)
        if node.name == "div" and node.inputs[0].made_by("div"):
            formula.term = _one_division(*terms) or formula.term
        self.formulas[node] = formula
        self.depths[node] = max(
            (
                int(self.depths[x.base.node]) + (not self._is_aligned(x))
                for x in formula.operands
            ),
            default=1,
        )
        shared = len(set(node.output.users)) > 1
        if node.output.aval.dtype == np.float32 and (
            (shared and formula.is_costly(node.output.aval.size))
            or len(formula.nodes) > _LONGEST_CHAIN
        ):
            self._stored.add(node.output)

    def _grouped(self) -> dict[Hashable, list[Node]]:
        """Returns the roots of each loop, in order."""
        leaders: dict[Hashable, Hashable] = {}

        def leader(x: Hashable) -> Hashable:
            while (up := leaders.setdefault(x, x)) != x:
                leaders[x] = x = leaders[up]
            return x

        roots = [node for node in self.formulas if node.output in self._stored]
        for node in roots:
            arrays = [x for x in self.formulas[node].operands if not x.is_repeated]
            for x in arrays + [Operand.whole(node.output)] * (not loops.reduces(node)):
                leaders[leader((self.depths[node], x))] = leader(node)
        groups = collections.defaultdict(list)
        for node in roots:
            groups[leader(node)].append(node)
        for node in roots:
            for x in self.formulas[node].operands:
                if x.base.node in self.formulas and leader(x.base.node) != leader(node):
                    self._wanted.add(x.base)
        return groups

    def loop(self, roots: list[Node]) -> Loop | None:
        """Returns the loop for a group, unless XLA should have it."""
        terms = {node.output: self.formulas[node].term for node in roots}
        same = {x: term for x, term in terms.items() if not loops.reduces(x.node)}  # type: ignore[arg-type]
        returned = {x for x in terms if self._graph.result in x.users}
        stores = {x: t for x, t in terms.items() if x in self._wanted or x in returned}
        loop = Loop.of(stores, same)
        if len(same) == len(terms):
            if not any(isinstance(term, Apply) for term in terms.values()):
                return None
            # XLA can join such results with their use, as in the sum over the clients.
            if self._wanted.isdisjoint(terms) and not any(_states(loop, self._graph)):
                return None
        return loop if loop.suits_kernel() else None


def fuse(graph: Graph) -> None:
    """Replaces what it can by loops, and orders the nodes by their depths."""
    rules = _rules(graph)
    while True:
        grouping = _Grouping(graph, rules)
        found = {roots[-1]: grouping.loop(roots) for roots in grouping.groups.values()}
        taken = {last: loop for last, loop in found.items() if loop}
        if len(taken) == len(found):
            break
        # XLA rounds otherwise, so a value that both computed might not equal itself.
        for roots in grouping.groups.values():
            for root in () if roots[-1] in taken else roots:
                for node in grouping.formulas[root].nodes:
                    rules.pop(node, None)
    if taken:
        _install(graph, taken, grouping.depths)


def _install(graph: Graph, taken: dict[Node, Loop], depths: Depths) -> None:
    added = []
    for last, loop in taken.items():
        node = Node(loops.NAME, last.eqn, last.position, loop)
        node.read([x.base for x in loop.inputs])
        node.outputs = [x.value for x in loop.outputs]
        depths[node] = depths[last]
        added.append(node)
    replaced = [x.node for node in added for x in node.outputs if x.node]
    for node in added:
        for x in node.outputs:
            x.node = node
    for node in replaced:
        node.read([])
        node.removed = True
    graph.nodes = [node for node in (*graph.nodes, *added) if not node.removed]
    for node in graph.nodes:  # New weights come last, so that they can replace the old.
        users = {user for x in node.outputs for user in x.users}
        if users == {graph.result} and not node.eqn.effects:
            depths[node] = math.inf if node.name == loops.NAME else _LAST_BUT_LOOPS
    for node in added:
        _update_in_place(node, graph, depths)
    graph.nodes.sort(key=lambda node: (depths[node], node.position))
    for position, node in enumerate([*graph.nodes, graph.result]):
        node.position = position


def _states(loop: Loop, graph: Graph) -> list[Operand]:
    """Returns the inputs of the graph that a loop reads whole, in the graph's order."""
    whole = [x for x in loop.inputs if x.is_whole and x.base.aval.dtype == np.float32]
    states = [x for x in whole if not x.base.node and x.base in graph.inputs]
    return sorted(states, key=lambda x: graph.inputs.index(x.base))


def _update_in_place(node: Node, graph: Graph, depths: Depths) -> None:
    """Lets the new weights and optimizer state of a step overwrite the old ones.

    A body returns its state in the order in which it takes it, after its constants. If
    that pairs the wrong arrays, XLA copies them.
    """
    loop, results = node.run, graph.result.inputs
    assert isinstance(loop, Loop)
    returned = [x for x in loop.outputs if graph.result in x.value.users]
    returned.sort(key=lambda x: results.index(x.value))
    earlier: dict[Value, None] = {}
    for output, state in zip(returned[::-1], _states(loop, graph)[::-1], strict=False):
        readers = [reader for reader in _readers(state.base) if reader is not node]
        if (
            output.value.shape == state.base.shape
            and loop.may_overwrite(output, state)
            and all(depths.get(reader, math.inf) < depths[node] for reader in readers)
        ):
            loop.overwrites[output] = state
            for reader in readers:
                earlier |= dict.fromkeys(
                    [x for x in reader.outputs if _is_plain(x)][:1]
                )
    # XLA copies the old state unless it can tell that the others have read it.
    node.read([*node.inputs, *earlier])


def _is_plain(value: Value) -> bool:
    """Tells whether it is an array of numbers that is computed anyway."""
    dtype = value.aval.dtype if isinstance(value.aval, Aval) else None
    return bool(value.users) and isinstance(dtype, np.dtype) and dtype.itemsize > 0


def _readers(value: Value) -> Iterator[Node]:
    for user in value.users:
        if user.name in ("reshape", "squeeze"):
            yield from _readers(user.output)
        else:
            yield user
