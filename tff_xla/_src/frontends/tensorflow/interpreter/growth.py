"""Makes room for the `TensorArray`s that grow in a loop or a branch.

XLA cannot resize what its control flow carries, so such a list is first given the most
elements that it can come to have. Call `most` the largest of the lists' lengths and of
the counters that index them. Reading the function's graph shows how much one step can
add to `most`, and the number of steps has a bound.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.graph import Edge, Function, Node
from tff_xla._src.frontends.tensorflow.values import intervals, tensors
from tff_xla._src.frontends.tensorflow.values.tensor_list import LONGEST, Buffer
from tff_xla._src.passes.padding import symbols

_CALLS = ("PartitionedCall", "If", "Case")
_KEEP = ("Identity", "Snapshot", "StopGradient", "TensorListLength")


@dataclasses.dataclass(frozen=True)
class _Most:
    """An integer or a length is at most `extra` more than 0 or some parameters."""

    extra: float
    sources: frozenset[int] = frozenset()

    def plus(self, extra: float) -> "_Most":
        return _Most(self.extra + extra, self.sources)


_UNKNOWN = _Most(math.inf)


@dataclasses.dataclass(frozen=True)
class Growth:
    """What a function does to the lists among its parameters."""

    positions: frozenset[int]  # Of the lists that grow, and of their counters.
    step: int  # The most that one call adds to the largest of those.
    in_branch: bool  # Whether the data may decide how long a list gets.

    def reserve(self, state: Sequence[Any], steps: Size | None) -> list[Any]:
        """Returns the state with room for `steps` calls, if that can be known."""
        most = self._most(state, steps)
        return [
            x.with_capacity(int(most), is_reserved=True)
            if most <= LONGEST and i in self.positions and isinstance(x, Buffer)
            else x
            for i, x in enumerate(state)
        ]

    def bound(self, state: Sequence[Any], steps: Size | None, final: list[Any]) -> None:
        """Marks the counters in a loop's `final` state, for the next loop."""
        if (most := self._most(state, steps)) <= LONGEST:
            for i in self.positions:
                if tensors.is_number(x := final[i]) and not tensors.is_static(x):
                    final[i] = intervals.within(x, (np.iinfo(x.dtype).min, int(most)))

    def _most(self, state: Sequence[Any], steps: Size | None) -> float:
        if steps is None or is_reserved(state) or max(self.positions) >= len(state):
            return math.inf
        start = max(0, *(_greatest(state[i]) for i in self.positions))
        return start + symbols.padded_size(steps) * self.step


def of_loop(body: Function, count: int | None = None) -> Growth | None:
    """Reads a function whose first `count` results are its next first parameters."""
    if not _grows(body):
        return None
    reader = _Reader()
    results = reader.call(body, _parameters(body))[:count]
    reached, positions = reader.written, frozenset[int]()
    while reached.sources != positions:
        positions = reached.sources
        reached = _larger(
            reached, *(x for i, x in enumerate(results) if i in positions)
        )
    return reader.growth(reached)


def of_branches(branches: Sequence[Function]) -> Growth | None:
    """Reads functions of which one is called."""
    reader = _Reader()
    for branch in filter(_grows, branches):
        reader.call(branch, _parameters(branch))
    return reader.growth(reader.written)


def is_reserved(values: Sequence[Any]) -> bool:
    """Tells whether enclosing control flow has made room in one of these."""
    return any(isinstance(x, Buffer) and x.is_reserved for x in values)


def released(results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """Returns the results of control flow, whose lists need new room to grow again."""
    if is_reserved(operands):
        return list(results)
    return [x.replace(is_reserved=False) if is_reserved([x]) else x for x in results]


def _greatest(x: Any) -> float:
    if isinstance(x, Buffer):
        return intervals.of(x.bounded_length())[1]
    return intervals.of(x)[1] if tensors.is_number(x) else math.inf


def _parameters(function: Function) -> list[_Most]:
    return [_Most(0, frozenset([i])) for i in range(len(function.parameters))]


def _larger(*values: _Most) -> _Most:
    sources = frozenset[int]().union(*(x.sources for x in values))
    return _Most(max(x.extra for x in values), sources)


def _resizes(node: Node) -> bool:
    return node.op == "TensorListSetItem" and node["resize_if_index_out_of_bounds"]


class _Reader:
    """Evaluates functions on `_Most`s."""

    def __init__(self) -> None:
        self.written = _Most(0)  # The length of any list after any write.
        self._in_branch = False

    def growth(self, reached: _Most) -> Growth | None:
        if not reached.sources or reached.extra == math.inf:
            return None
        return Growth(reached.sources, int(reached.extra), self._in_branch)

    def call(self, function: Function, args: Sequence[_Most]) -> list[_Most]:
        pairs = zip(function.parameters, args, strict=True)
        values = {(edge.node, 0): x for edge, x in pairs}

        def read(edge: Edge | None) -> _Most:
            return (
                values.get((edge.node, edge.position), _UNKNOWN) if edge else _UNKNOWN
            )

        for node in function.nodes.values():
            inputs = list(map(read, node.inputs))
            is_call = node.op.endswith(_CALLS)
            made = (
                self._branches(node, inputs) if is_call else [self._one(node, inputs)]
            )
            values |= {(node.name, i): x for i, x in enumerate(made)}
        return list(map(read, function.results))

    def _branches(self, node: Node, inputs: list[_Most]) -> list[_Most]:
        functions = [node.library[name] for name in node.callees]
        chooses = not node.op.endswith("PartitionedCall")
        self._in_branch |= chooses and any(map(_grows, functions))
        results = [self.call(function, inputs[chooses:]) for function in functions]
        return [_larger(*each) for each in zip(*results, strict=True)]

    def _one(self, node: Node, inputs: list[_Most]) -> _Most:
        if any(_grows(node.library[name]) for name in node.callees):
            self.written = _UNKNOWN  # An inner loop takes any number of steps.
        if node.op in _KEEP:
            return inputs[0]
        if node.op == "Const" and node["dtype"].kind == "i" and not node["value"].ndim:
            return _Most(int(node["value"]))
        if node.op == "Cast" and node["DstT"].kind == "i":
            return {"b": _Most(1), "i": inputs[0]}.get(node["SrcT"].kind, _UNKNOWN)
        if node.op in ("Add", "AddV2"):
            fixed, other = sorted(inputs, key=lambda x: len(x.sources))
            return _UNKNOWN if fixed.sources else other.plus(fixed.extra)
        if node.op in ("Select", "SelectV2"):
            return _larger(*inputs[1:])
        if node.op == "TensorListSetItem":
            if not _resizes(node):
                return inputs[0]
            length = _larger(inputs[0], inputs[1].plus(1))
            if inputs[0].sources:  # Else the function has made the list itself.
                self.written = _larger(self.written, length)
            return length
        return _UNKNOWN


def _grows(function: Function) -> bool:
    """Tells whether the function may write beyond the end of a list."""
    return "TensorListSetItem" in function.ops and any(map(_resizes, function.walk()))
