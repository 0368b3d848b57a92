"""Describes one call of the kernel in `csrc/loops.h`.

All of a loop's arrays have their elements in one order, that of its row-major results.
So a reshape changes nothing, and a broadcast or a reduction is a stride of 0.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_xla._src.passes.graph import Node, Shape, Value
from tff_xla._src.passes.kernels import views
from tff_xla._src.passes.kernels.instructions import (
    FOR_SCALAR,
    Code,
    Constant,
    Op,
    Term,
)

NAME = "tff_xla_loop"
_KINDS = {"reduce_sum": 2, "reduce_max": 3}  # As `Kind`; an input is 0, and the rest 1.
_MOST_AXES, _MOST_ARRAYS, _MOST_SLOTS = 8, 48, 256
_ELEMENTS_PER_THREAD = 2**17
_SMALLEST_BLOCK = 32  # Below it, finding a block takes longer than XLA's own loop.

Axes = tuple[tuple[int, int], ...]  # A size and a stride for each, the minor one first.


def merged(shape: Shape, strides: Sequence[int]) -> Axes:
    """Returns the fewest axes that reach the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, stride))
    return tuple(axes)


def reduces(node: Node) -> bool:
    """Tells whether it is a sum or a maximum of several elements."""
    return node.name in _KINDS and node.inputs[0].aval.size > node.output.aval.size


class Operand(NamedTuple):
    """The elements of an array that a loop reads."""

    base: Value
    offset: int
    axes: Axes

    @classmethod
    def whole(cls, base: Value) -> "Operand":
        return cls(base, 0, ((base.aval.size, 1),))

    @property
    def is_whole(self) -> bool:
        return self == Operand.whole(self.base)

    @property
    def is_repeated(self) -> bool:
        return any(not stride for _, stride in self.axes)


def is_scalar(x: Term) -> bool:
    """Tells whether all elements of a term are the same one."""
    if isinstance(x, Operand):
        return not any(stride for _, stride in x.axes)
    return isinstance(x, Constant)


class Output(NamedTuple):
    value: Value
    kind: int
    axes: Axes

    @classmethod
    def of(cls, value: Value) -> "Output":
        """Describes the result of an elementwise node or of a reduction."""
        node = value.node
        assert node
        if not reduces(node):
            return cls(value, 1, Operand.whole(value).axes)
        shape, kept = node.inputs[0].shape, iter(views.row_major(value.shape))
        reduced = node.params["axes"]
        strides = [0 if axis in reduced else next(kept) for axis in range(len(shape))]
        return cls(value, _KINDS[node.name], merged(shape, strides))


def _ends(axes: Axes) -> Iterable[int]:
    return itertools.accumulate((size for size, _ in axes), lambda a, b: a * b)


def _stride(axes: Axes, step: int) -> int:
    """Returns how far `step` elements of the loop move in an array."""
    for size, stride in axes:
        if step < size:
            return step * stride
        step //= size
    return 0


@dataclasses.dataclass
class Loop:
    """A node's `run`. Its first operands are `inputs`; any others only order it."""

    outputs: list[Output]
    code: Code
    overwrites: dict[Output, Operand] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        used = dict.fromkeys(x for _, slots in self.code.instructions for x in slots)
        self.inputs = [x for x in used if isinstance(x, Operand)]
        self._constants = [x for x in used if isinstance(x, Constant)]
        self._arrays: list[Operand | Output] = [*self.inputs, *self.outputs]
        slots = dict.fromkeys([*self._arrays, *self._constants]) | used
        self._slots: dict[Hashable, int] = {x: i for i, x in enumerate(slots)}
        # How many elements lie within each axis, and those after it.
        self._ends = sorted({1, *(n for x in self._arrays for n in _ends(x.axes))})

    @classmethod
    def of(cls, stores: Mapping[Value, Term], same: Mapping[Value, Term]) -> "Loop":
        """Computes `stores`. Their terms may read the arrays in `same`."""
        outputs = {Output.of(value): term for value, term in stores.items()}
        known = {Operand.whole(value): term for value, term in same.items()}
        return cls(list(outputs), Code(outputs, known))  # type: ignore[arg-type]

    def suits_kernel(self) -> bool:
        ends = self._ends
        return (
            all(b % a == 0 for a, b in itertools.pairwise(ends))
            and (len(ends) <= 3 or ends[2] >= _SMALLEST_BLOCK)
            and len(ends) <= _MOST_AXES
            and ends[-1] < 2**31
            and all(x.base.aval.size < 2**31 for x in self.inputs)
            and len(self._arrays) <= _MOST_ARRAYS
            and len(self._slots) <= _MOST_SLOTS
        )

    def may_overwrite(self, output: Output, operand: Operand) -> bool:
        """Tells whether each element of `operand` is read before `output` gets it."""
        steps = self.code.instructions
        first = steps.index((Op.STORE, [output]))
        return (
            output.kind not in _KINDS.values()
            and [x for x in self.inputs if x.base is operand.base] == [operand]
            and operand.is_whole
            and not any(operand in slots for _, slots in steps[first:])
        )

    def _plan(self) -> list[int]:
        ends = self._ends[::-1]
        ends = ends[:1] * (3 - len(ends)) + ends  # The kernel needs rows and columns.
        counts = len(self.inputs), len(self.outputs), len(self._constants)
        plan = [ends[0] // _ELEMENTS_PER_THREAD, len(ends) - 1, *counts]
        plan.append(len(self._slots) - sum(counts))
        plan += (a // b for a, b in itertools.pairwise(ends))
        for x in self._arrays:
            if isinstance(x, Operand):
                plan += 0, x.offset, -1
            else:
                plan += x.kind, 0, self._slots.get(self.overwrites.get(x), -1)
            plan += (_stride(x.axes, step) for step in ends[1:])
        plan += (x.bits for x in self._constants)
        for op, slots in self.code.instructions:
            if op in FOR_SCALAR and any(map(is_scalar, slots)):
                op, slots = FOR_SCALAR[op], sorted(slots, key=is_scalar, reverse=True)
            plan += [op, *map(self._slots.__getitem__, slots), 0, 0][:3]
        return [*plan, Op.END, 0, 0]

    def __call__(self, *operands: Any) -> Sequence[jax.Array]:
        shapes = [jax.ShapeDtypeStruct(x.value.shape, np.float32) for x in self.outputs]
        pairs = self.overwrites.items()
        aliases = {self.inputs.index(x): self.outputs.index(out) for out, x in pairs}
        call = jax.ffi.ffi_call(NAME, shapes, input_output_aliases=aliases)
        return call(*operands, plan=np.array(self._plan(), np.int32))
