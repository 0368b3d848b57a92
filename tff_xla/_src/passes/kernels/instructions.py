"""Turns elementwise primitives into the instructions of `csrc/instructions.h`."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tff_xla._src.passes.graph import Node

Op = enum.IntEnum(  # type: ignore[misc]
    "Op",
    "LOAD STORE PRODUCT ADD_PRODUCT ADD SUBTRACT SUBTRACT_FROM MULTIPLY DIVIDE "
    "DIVIDE_INTO MAXIMUM MINIMUM LESS GREATER AT_MOST AT_LEAST EQUAL SAME_BITS AND OR "
    "XOR IF ELSE THEN SCALED ADD_SCALED SHIFT SCALE SQRT EXP TANH END",
    start=0,
)
# An operation takes its first operand from the registers. These forms take a later one.
_FORMS = {
    Op.SUBTRACT: [Op.SUBTRACT_FROM],
    Op.DIVIDE: [Op.DIVIDE_INTO],
    Op.LESS: [Op.GREATER],
    Op.AT_MOST: [Op.AT_LEAST],
    Op.IF: [Op.ELSE, Op.THEN],
}
# Faster forms, for a first operand that is a scalar.
FOR_SCALAR = {
    Op.PRODUCT: Op.SCALED,
    Op.ADD_PRODUCT: Op.ADD_SCALED,
    Op.ADD: Op.SHIFT,
    Op.MULTIPLY: Op.SCALE,
}


@dataclasses.dataclass(frozen=True)
class Constant:
    bits: int


@dataclasses.dataclass(frozen=True, eq=False)
class Apply:
    op: Op
    args: "tuple[Term, ...]"


Term = Hashable  # An `Apply`, a `Constant`, or anything else that stands for an array.


def constant(x: Any, dtype: Any = np.float32) -> Constant:
    """Returns a scalar as the instructions read it."""
    if dtype == np.bool_:
        return Constant(-int(x))
    wide = np.asarray(x, dtype).astype(np.int32 if dtype == np.int32 else np.float32)
    return Constant(int(wide.view(np.int32)))


_ZERO, _ONE, _INFINITY = map(constant, (0, 1, np.inf))
_SIGN, _MAGNITUDE, _TRUE = Constant(-(2**31)), Constant(2**31 - 1), Constant(-1)


def _op(op: Op) -> Callable[..., Term]:
    return lambda *args: Apply(op, args)


_add, _sub, _mul, _div = map(_op, (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE))
_and, _xor, _less, _equal = map(_op, (Op.AND, Op.XOR, Op.LESS, Op.EQUAL))
_at_most, _sqrt, _exp = map(_op, (Op.AT_MOST, Op.SQRT, Op.EXP))


def _power(x: Term, y: int) -> Term:
    if y <= 1:
        return x if y == 1 else _div(_ONE, _power(x, -y)) if y else _ONE
    return _mul(x, _power(x, y - 1)) if y % 2 else _power(_mul(x, x), y // 2)


# By the name of a primitive, under the kinds of its operands: float, bool or int.
_RULES: dict[str, dict[str, Callable[..., Term]]] = {
    "f": {
        "abs": lambda x: _and(x, _MAGNITUDE),
        "exp": _exp,
        "is_finite": lambda x: _less(_and(x, _MAGNITUDE), _INFINITY),
        "logistic": lambda x: _div(_ONE, _add(_ONE, _exp(_xor(x, _SIGN)))),
        "neg": lambda x: _xor(x, _SIGN),
        "one_minus_square": lambda x: _mul(_add(_ONE, x), _sub(_ONE, x)),
        "rsqrt": lambda x: _div(_ONE, _sqrt(x)),
        "sqrt": _sqrt,
        "square": lambda x: _mul(x, x),
        "tanh": _op(Op.TANH),
        "tff_xla_rounded": lambda x: x,  # Each instruction rounds.
    },
    "ff": {
        "add": _add,
        "add_any": _add,
        "div": _div,
        "eq": _equal,
        "ge": lambda x, y: _at_most(y, x),
        "gt": lambda x, y: _less(y, x),
        "le": _at_most,
        "lt": _less,
        "max": _op(Op.MAXIMUM),
        "min": _op(Op.MINIMUM),
        "mul": _mul,
        "ne": lambda x, y: _xor(_equal(x, y), _TRUE),
        "sub": _sub,
    },
    "b": {"not": lambda x: _xor(x, _TRUE)},
    "bb": {"and": _and, "or": _op(Op.OR)},
    "bff": {"select_n": _op(Op.IF)},
    "ii": {"eq": _op(Op.SAME_BITS)},
}
_CONVERSIONS: dict[str, Callable[..., Term]] = {
    "bf": lambda x: _and(x, _ONE),
    "fb": lambda x: _xor(_equal(x, _ZERO), _TRUE),
    "ff": lambda x: x,
}
_KINDS = {np.dtype(np.float32): "f", np.dtype(np.bool_): "b", np.dtype(np.int32): "i"}


def rule(node: Node) -> Callable[..., Term] | None:
    """Returns the function from the terms of a node's operands to its own, if any."""
    if node.run or len(node.outputs) != 1 or node.params.get("accuracy") is not None:
        return None
    dtypes = [getattr(x.aval, "dtype", None) for x in (*node.inputs, node.output)]
    kinds = "".join(_KINDS.get(dtype, "?") for dtype in dtypes)  # type: ignore[arg-type]
    if kinds[-1] not in "fb":
        return None
    if node.name == "convert_element_type":
        return _CONVERSIONS.get(kinds)
    if node.name == "integer_pow" and kinds == "ff":
        return functools.partial(_power, y=node.params["y"])
    if node.name == "mul" and (masks := [i for i in (1, 0) if _is_mask(node, i)]):
        # XLA makes a selection of `mask * x`, and users' code relies on its dropping
        # the NaN where the mask is false.
        i = masks[0]
        return lambda *xs: Apply(Op.IF, (_equal(xs[i], _ZERO), xs[1 - i], _ZERO))
    return _RULES.get(kinds[:-1], {}).get(node.name)


def _is_mask(node: Node, position: int) -> bool:
    """Tells whether a factor is converted from Booleans, and is not broadcast."""
    value = node.inputs[position]
    if value.shape != node.output.shape:
        return False
    while maker := value.made_by("reshape"):
        value = maker.inputs[0]
    if not (maker := value.made_by("convert_element_type")):
        return False
    [flags] = maker.inputs
    return flags.aval.dtype == np.bool_ and not flags.made_by("broadcast_in_dim")


class Code:
    """The instructions that store each of some terms in a slot.

    A slot is named by the array or constant in it, or by the `Apply` that it saves.
    `same` gives the terms of arrays that are computed here too, the earlier first.
    """

    def __init__(
        self, stores: Mapping[Hashable, Term], same: Mapping[Hashable, Term]
    ) -> None:
        self.instructions: list[tuple[Op, Sequence[Hashable]]] = []
        self._known: dict[Hashable, Term] = {}
        self._uses: collections.Counter[Term] = collections.Counter()
        for array, term in same.items():
            self._known[array] = self._shared(term)
        results = {slot: self._shared(term) for slot, term in stores.items()}
        self._uses.update(results.values())
        self._homes = {term: slot for slot, term in results.items()}
        self._saved: set[Term] = set()
        self._latest: Term = None
        for array in same:  # In order, so that a long chain is no deep recursion.
            self._operand(self._known[array])
        for slot, term in results.items():
            if term not in self._saved or self._homes[term] != slot:
                self._compute(term)
                if term not in self._saved or self._homes[term] != slot:
                    self.instructions.append((Op.STORE, [slot]))

    def _shared(self, term: Term) -> Term:
        """Returns one object for all equal terms, and counts the uses of each."""
        if isinstance(term, Apply) and term not in self._known:
            key = term.op, tuple(map(self._shared, term.args))
            if key not in self._known:
                self._known[key] = Apply(*key)
                self._uses.update(key[1])
            self._known[term] = self._known[key]
        return self._known.get(term, term)

    def _in_memory(self, term: Term) -> bool:
        return term in self._saved or not isinstance(term, Apply)

    def _operand(self, term: Term) -> Hashable:
        """Returns the slot of a term, which is computed first if need be."""
        if not isinstance(term, Apply):
            return term
        if term not in self._saved:
            self._compute(term)
            self._save(term)
        return self._homes.get(term, term)

    def _save(self, term: Term) -> None:
        if term not in self._saved:
            self.instructions.append((Op.STORE, [self._homes.get(term, term)]))
            self._saved.add(term)

    def _is_plain_product(self, term: Term) -> bool:
        return (
            isinstance(term, Apply)
            and term.op == Op.MULTIPLY
            and all(map(self._in_memory, term.args))
        )

    def _compute(self, term: Term) -> None:
        """Brings a term into the registers."""
        if term == self._latest:
            return
        if isinstance(term, Apply) and term not in self._saved:
            self._apply(term)
            if self._uses[term] > 1:
                self._save(term)
        else:
            self.instructions.append((Op.LOAD, [self._operand(term)]))
        self._latest = term

    def _apply(self, term: Apply) -> None:
        args: Any = term.args
        if self._is_plain_product(term) and self._latest not in args:
            self.instructions.append((Op.PRODUCT, list(map(self._operand, args))))
            return
        for x, product in (args, args[::-1]) if term.op == Op.ADD else ():
            if self._uses[product] == 1 and self._is_plain_product(product):
                self._compute(x)
                factors = list(map(self._operand, product.args))
                self.instructions.append((Op.ADD_PRODUCT, factors))
                return
        ranks = [(not self._in_memory(x), x == self._latest) for x in args]
        held = max(range(len(args)), key=lambda i: (ranks[i], i))
        others = [self._operand(x) for i, x in enumerate(args) if i != held]
        self._compute(args[held])
        forms = [term.op, *_FORMS.get(term.op, [term.op])]
        self.instructions.append((forms[held], others))
