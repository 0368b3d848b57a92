"""Calls the product kernel, with as much as it can do of the code around it.

`contractions` and `convolutions` say what is summed. Here that is joined with what
follows: a transposition and a mask, which only change where results are stored, and
then a scale, a bias, another array, a ReLU and a ReLU's gradient, in this order. A
step of SGD is a scale and another array, the weights, and is done in their buffer.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import lax

from tff_xla._src.passes import patterns
from tff_xla._src.passes.graph import Node, Shape, Value
from tff_xla._src.passes.kernels import library, loops, regions, views
from tff_xla._src.passes.kernels.regions import Region

NAME = "tff_xla_product"
_WORK_PER_THREAD = 2**23  # Multiplications. Waking a thread takes about as long.
_MOST_ELEMENTS = 2**30  # Offsets are 32-bit.


class _Header(NamedTuple):
    """As `ProductHeader` in `csrc/product_handlers.h`, in the operands' order."""

    most_parts: int
    in_order: bool
    sign: int
    has_scale: bool
    bias_size: int
    has_addend: bool
    relu: bool
    gating: int
    limits: int
    tiny_blocks: bool


class Result:
    """The result of an equation, and where its transpositions would put it."""

    def __init__(self, node: Node, limited: set[int] | None = None) -> None:
        """`limited` has the axes that may end early; by default, all of them."""
        self.value, self.limits = node.output, patterns.Limits()
        if user := self.value.only_user("select_n"):
            inner, limits = patterns.masked(user.output)
            if inner is self.value and (limited is None or limits.keys() <= limited):
                self.value, self.limits = user.output, limits
        self._untransposed, self.shape = self.value, self.value.shape
        self.order = list(range(len(self.shape)))  # The axes as stored, the last minor.
        while user := self.value.only_user("transpose"):
            self.order = [self.order[axis] for axis in user.params["permutation"]]
            self.value = user.output
        self.transposed = False  # Whether XLA must still put the axes in order.

    def minor(self) -> int | None:
        """Returns the contiguous axis."""
        return next((a for a in reversed(self.order) if self.shape[a] > 1), None)

    def make_minor(self, axis: int) -> None:
        if self.shape[axis] > 1 and self.minor() != axis:
            self.order = [*(a for a in range(len(self.shape)) if a != axis), axis]
            self.value, self.transposed = self._untransposed, True

    def strides(self) -> list[int]:
        stored = views.row_major([self.shape[axis] for axis in self.order])
        return [stored[self.order.index(axis)] for axis in range(len(self.shape))]


class Sizes:
    """Numbers the run-time sizes of one call."""

    def __init__(self) -> None:
        self.values: list[Value] = []

    def number(self, size: Value | None) -> int:
        if size is None:
            return regions.UNLIMITED
        if size not in self.values:
            self.values.append(size)
        return self.values.index(size)


@dataclasses.dataclass
class Product:
    """One call of the kernel."""

    kernel: ClassVar[str] = "product"
    a: Value
    b: Value
    regions: list[Region]
    sizes: Sizes
    result: Result
    # Whether each sum is one chain, whatever its length. Equal windows in different
    # regions then stay ties. Otherwise blocks of terms are summed first, more exactly.
    in_order: bool = False
    prepare: Callable[[jax.Array], jax.Array] | None = None  # XLA does it to `a` first.
    sign: int = 1
    scale: Value | None = None
    bias: Value | None = None
    addend: Value | None = None
    relu: bool = False
    gate: patterns.Gate | None = None
    in_place: bool = False
    shape: Shape = ()  # Of the last node that it replaces.

    def install(self, name: str = NAME, fuse: bool = True) -> None:
        """Takes the place of the last node that it can do the work of."""
        rank = max(1 + len(r.batch + r.rows + r.terms) for r in self.regions)
        largest = max(x.aval.size for x in (self.a, self.b, self.result.value))
        if rank > regions.MOST_AXES or largest > _MOST_ELEMENTS:
            return
        value = self.result.value
        if fuse and not self.result.transposed:
            for step in (self._scaled, self._biased, self._added, self._activated):
                value = step(value)
        self.shape, gate = value.shape, self.gate and self.gate.x
        extras = [self.scale, self.bias, self.addend, gate, *self.sizes.values]
        assert value.node
        value.node.replace(name, self, [self.a, self.b, *filter(None, extras)])

    def _scaled(self, value: Value) -> Value:
        while True:
            value = patterns.copied(value)
            if user := value.only_user("neg"):
                self.sign = -self.sign
            elif (user := _combined(value, "mul")) and self.scale is None:
                self.scale = patterns.scalar(patterns.other(user, value))
                if self.scale is None:
                    return value
            else:
                return value
            value = user.output

    def _biased(self, value: Value) -> Value:
        user = _combined(value, "add")
        bias = user and patterns.bias(patterns.other(user, value), value.shape)
        if not (user and bias):
            return value
        size = bias.aval.size
        if any(
            size % r.column.size
            or any(axis.out % size for axis in r.rows)
            or any(
                start % r.column.size for start in (r.out, *(x.out for x in r.batch))
            )
            for r in self.regions
        ):
            return value
        self.bias = bias
        return patterns.copied(user.output)

    def _added(self, value: Value) -> Value:
        user = _combined(value, "add", "add_any", "sub")
        if not user or (addend := patterns.other(user, value)).shape != value.shape:
            return value
        if (scaled := addend.made_by("mul")) and any(
            map(patterns.scalar, scaled.inputs)
        ):
            return value  # Momentum or weight decay, which `fusion` need not store.
        if user.name == "sub":
            if user.inputs[0] is value or self.bias:
                return value
            self.sign = -self.sign
        self.addend = addend
        return patterns.copied(user.output)

    def _activated(self, value: Value) -> Value:
        if node := patterns.detach_relu(value):
            self.relu, value = True, node.output
        self.gate = patterns.gate(value)
        return self.gate.node.output if self.gate else value

    def encoded(self) -> list[int]:
        """Returns what follows the header in the plan."""
        return [number for region in self.regions for number in region.encoded()]

    def __call__(self, a: jax.Array, b: jax.Array, *extras: Any) -> list[jax.Array]:
        work = sum(
            math.prod(axis.size for axis in (r.column, *r.batch, *r.rows, *r.terms))
            for r in self.regions
        )
        header = _Header(
            most_parts=min(work // _WORK_PER_THREAD, _MOST_ELEMENTS),
            in_order=self.in_order,
            sign=self.sign,
            has_scale=self.scale is not None,
            bias_size=self.bias.aval.size if self.bias else 0,
            has_addend=self.addend is not None,
            relu=self.relu,
            gating=self.gate.code if self.gate else 0,
            limits=len(self.sizes.values),
            tiny_blocks=_has_tiny_blocks(work),
        )
        plan = [*header, *self.encoded()]
        operands = [self.prepare(a) if self.prepare else a, b, *extras]
        result, aliases = self.result, {}
        if self.in_place:
            addend = 2 + header.has_scale + bool(header.bias_size)
            operands[addend] = lax.reshape(operands[addend], self.shape)
            aliases = {addend: 0}
        if not result.transposed:
            return [library.call(self.kernel, operands, self.shape, plan, aliases)]
        shape = tuple(result.shape[axis] for axis in result.order)
        stored = library.call(self.kernel, operands, shape, plan)
        return [lax.transpose(stored, np.argsort(result.order).tolist())]


def _has_tiny_blocks(work: int) -> bool:
    """Tests replace this, so that small products take the paths of large ones."""
    return False


def _combined(value: Value, *names: str) -> Node | None:
    user = value.only_user(*names)
    same = user and user.output.shape == value.shape
    return user if user and same and user.output.aval.dtype == np.float32 else None


def update_in_place(node: Node, result: Node) -> None:
    """Lets a product overwrite its addend, if that is the last use of it."""
    product = node.run
    if not isinstance(product, Product) or (addend := product.addend) is None:
        return
    readers = [user for user in _readers(addend) if user is not node]
    if addend in (product.a, product.b) or any(
        reader.position > node.position for reader in readers
    ):
        return
    # An input of a loop's body is a constant of the loop, unless the body renews it.
    if addend.node is None and result not in node.output.users:
        return
    # XLA copies the addend unless it can tell that the others have read it.
    kernels = NAME, loops.NAME
    earlier = dict.fromkeys(x.outputs[0] for x in readers if x.name in kernels)
    in_place = dataclasses.replace(product, in_place=True)
    node.replace(NAME, in_place, [*node.inputs, *earlier])


def _readers(value: Value) -> Sequence[Node]:
    shared = [user.output for user in value.users if user.name == "reshape"]
    return [*value.users, *(reader for view in shared for reader in _readers(view))]
