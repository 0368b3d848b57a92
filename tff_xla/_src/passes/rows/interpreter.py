"""Evaluates a jaxpr with a `Table` in the place of each array of a table's shape."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Array, Jaxpr, PyTree
from tff_xla._src.passes.graph import Shape
from tff_xla._src.passes.padding import arrays
from tff_xla._src.passes.rows import lookups, storing
from tff_xla._src.passes.rows.lookups import Lookup
from tff_xla._src.passes.rows.tables import (
    Block,
    Mapped,
    Plain,
    Rows,
    Stored,
    Table,
    Written,
)
from tff_xla._src.passes.rows.touched import NOWHERE, Touched
from tff_xla._src.passes.rows.untouched import Untouched

_ELEMENTWISE = jaxprs.ELEMENTWISE | {
    *("convert_element_type", "copy", "name", "reduce_precision", "stop_gradient"),
    "tff_xla_rounded",
}
_REDUCTIONS = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}
_DEEPEST = 64  # Each lookup repeats the operations since the table was last stored.
# So the code of a Python loop over the steps grows with the square of their number.
_MOST_REPEATED_WRITES = 64


class DeclinedError(Exception):
    """The arrays of this shape must stay whole."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


def has_rule(eqn: core.JaxprEqn) -> bool:
    """Tells whether an equation may read or make a table without making it whole."""
    name = eqn.primitive.name
    known = _ELEMENTWISE, _REDUCTIONS, jaxprs.CONTROL_FLOW, {"broadcast_in_dim"}
    calls = jaxprs.callee(eqn) is not None
    return calls or any(name in names for names in known) or lookups.count(eqn) > 0


class _Carried(NamedTuple):
    """What control flow passes on for a `Stored` table, apart from its buffer."""

    filled: Array  # How many rows of the list the buffer has.
    scalar: Array | None  # That of the untouched rows.


class Interpreter:
    """Holds the lists of touched rows and the buffers, as they are at this point.

    There is a list for each length of table. Each table that a loop or a `cond` returns
    has a buffer, whose number is in `numbers`.
    """

    def __init__(
        self,
        shapes: frozenset[Shape],
        numbers: Mapping[core.Var, int],
        touched: Mapping[int, Touched],
        buffers: Mapping[int, jax.Array],
    ) -> None:
        self._shapes, self._numbers, self._in_loop = shapes, numbers, False
        self.touched, self.buffers = dict(touched), dict(buffers)
        self._repeated_writes = 0

    def rule(self, eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        """Evaluates one equation. It is a rule for `jaxprs.interpret`."""
        inner = (x for e in (eqn, *jaxprs.nested(eqn)) for x in (*e.invars, *e.outvars))
        if not any(getattr(x.aval, "shape", ()) in self._shapes for x in inner):
            return jaxprs.bind(eqn, args)
        if eqn.primitive.name in jaxprs.CONTROL_FLOW:
            return self._control_flow(eqn, args)
        if (callee := jaxprs.callee(eqn)) is not None:
            if compat.prevents_cse(eqn):
                hidden = iter(jaxprs.recomputed(*(x for x in args if _is_array(x))))
                args = [next(hidden) if _is_array(x) else x for x in args]
            return jaxprs.interpret(callee, args, self.rule)
        if (result := self._by_rows(eqn, args)) is None:
            return jaxprs.bind(eqn, list(map(self.whole, args)))
        if isinstance(result, Table) and result.depth > _DEEPEST:
            raise DeclinedError(result.aval.shape)
        return [result]

    def whole(self, x: Any) -> Any:
        """Returns the array that a value stands for.

        Inside a loop it declines, since each step would go over the whole table anyway.
        """
        if _is_array(x):
            return x
        if self._in_loop:
            raise DeclinedError(x.aval.shape)

        @functools.cache
        def array(table: Table) -> jax.Array:
            operands = [y if _is_array(y) else array(y) for y in table.operands]
            return table.whole(self.touched[table.aval.shape[0]], operands)

        return array(x)

    def listing(self, length: int, conditions: Sequence[jax.Array]) -> Touched:
        """Returns a list, after adding all rows to it if a condition is false."""
        if conditions:
            holds = functools.reduce(jnp.logical_and, conditions)
            self.touched[length] = self.touched[length].with_all_unless(holds)
        return self.touched[length]

    def _by_rows(self, eqn: core.JaxprEqn, args: list[Any]) -> Any:
        name = eqn.primitive.name
        if name == "broadcast_in_dim" and _is_array(args[0]) and np.size(args[0]) == 1:
            rest = Untouched(scalar=lax.reshape(args[0], ()))
            return Plain(jaxprs.avals(eqn.outvars)[0], rest)
        if name in _ELEMENTWISE and (tables := [x for x in args if not _is_array(x)]):
            shape = jaxprs.avals(eqn.outvars)[0].shape
            alike = all(x.aval.shape == shape for x in tables)
            return Mapped(eqn, args) if alike else None
        if not args or _is_array(table := args[0]):
            return None
        if name in _REDUCTIONS:
            return self._reduced(eqn, table)
        if not lookups.count(eqn):
            return None
        lookup = Lookup(eqn, list(map(self.whole, args[1:])))
        rows, length = lookup.rows(), table.aval.shape[0]
        touched = self.touched[length]
        if name in lookups.READS:
            self._repeated_writes += len(table.writes)
            if self._repeated_writes > _MOST_REPEATED_WRITES:
                raise DeclinedError(table.aval.shape)
            numbers = lax.iota(np.int32, len(rows))
            positions = jnp.where(rows == NOWHERE, np.int32(-1), numbers)
            wanted = Rows(touched, rows)
            self.touched[length] = touched.after(wanted.places)
            return lookup.apply(wanted.of(table), positions)
        touched = touched.with_rows(rows)
        places = touched.find(rows)
        self.touched[length] = touched.after(places)
        return Written(table, lookup, rows, places)

    def _reduced(self, eqn: core.JaxprEqn, table: Table) -> jax.Array | None:
        """Reduces a whole table to a scalar, as a norm or a test for NaN does."""
        rest, name, aval = table.untouched, eqn.primitive.name, table.aval
        narrow = name == "reduce_sum" and aval.dtype.itemsize < 4
        if not rest or rest.base or narrow or len(eqn.params["axes"]) < aval.ndim:
            return None
        touched = self.listing(aval.shape[0], rest.conditions)
        combine = _REDUCTIONS[name]
        identity = arrays.identity(name.removeprefix("reduce_"), aval.dtype)

        def step(total: jax.Array, start: jax.Array) -> jax.Array:
            block = Block(touched, start)
            part = block.of(table)
            part = jaxprs.select(block.real, part, lax.broadcast(identity, part.shape))
            return combine(total, jaxprs.bind(eqn, [part])[0])

        others = np.int32(aval.shape[0]) - touched.count
        scalar = jnp.asarray(rest.scalar, aval.dtype)
        if name == "reduce_sum":
            width = np.array(aval.size // aval.shape[0]).astype(aval.dtype)
            scalar = scalar * width * jnp.asarray(others, aval.dtype)
        self.touched[aval.shape[0]], total = touched.fold(step, identity, jnp.int32(0))
        return jnp.where(others > 0, combine(total, scalar), total)

    def _control_flow(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        """Rebuilds it, with the lists and the buffers that it writes as its state."""
        name, outer, in_loop = eqn.primitive.name, dict(self.buffers), self._in_loop
        own = {i: x for i, x in enumerate(eqn.outvars) if x in self._numbers}
        made = (x for e in (eqn, *jaxprs.nested(eqn)) for x in e.outvars)
        written = {self._numbers[x] for x in made if x in self._numbers}
        rests: dict[int, Untouched] = {}

        def state() -> PyTree:
            return dict(self.touched), {n: self.buffers[n] for n in written}

        def resume(state: PyTree) -> None:
            self.touched, self.buffers = dict(state[0]), outer | state[1]

        def closed(values: Sequence[Any]) -> list[Any]:
            """Stores the tables among the values, and leaves a `_Carried` for each."""
            for i, var in own.items():
                rest = getattr(values[i], "untouched", None)
                if rest is None or rest.kind != rests.setdefault(i, rest).kind:
                    raise DeclinedError(jaxprs.avals([var])[0].shape)
            carried = self._stored({self._numbers[own[i]]: values[i] for i in own})
            return [
                carried[self._numbers[own[i]]] if i in own else self.whole(x)
                for i, x in enumerate(values)
            ]

        def opened(values: Sequence[Any]) -> list[Any]:
            """Turns each `_Carried` into a table again."""
            values = list(values)
            for i, var in own.items():
                rest = Untouched(rests[i].base, values[i].scalar)
                [aval], buffer = jaxprs.avals([var]), self.buffers[self._numbers[var]]
                values[i] = Stored(aval, rest, buffer, values[i].filled)
            return values

        def run(jaxpr: Jaxpr, before: PyTree, *inputs: Any) -> PyTree:
            resume(before)
            if name == "cond":
                outputs = jaxprs.interpret(jaxpr, args[1:], self.rule)
            else:
                first = len(inputs) - len(carry) - len(scanned)
                given = [*inputs[:first], *opened(inputs[first:])]
                outputs = jaxprs.interpret(jaxpr, given, self.rule)
            if jaxpr is not eqn.params.get("cond_jaxpr"):
                outputs = closed(outputs)
            return state(), outputs

        consts, carry, scanned = _operands(eqn, args)
        if any(i >= len(carry) for i in own) and name != "cond":
            raise DeclinedError(jaxprs.avals(own.values())[-1].shape)
        if name == "while" and jaxprs.predicate_shape(eqn):
            return jaxprs.bind(eqn, list(map(self.whole, args)))
        scanned = list(map(self.whole, scanned))
        operands = [*consts, *(closed(carry) if carry else []), *scanned]
        self._in_loop |= name != "cond"
        after, results = jaxprs.rebuild(eqn, operands, run, state())
        self._in_loop = in_loop
        resume(after)
        return opened(results)

    def _stored(self, tables: Mapping[int, Any]) -> dict[int, _Carried]:
        """Writes tables to the buffers with these numbers."""
        counts: dict[int, Array] = {}
        by_length: dict[int, dict[int, Any]] = {}
        for number, table in tables.items():
            if type(table) is Plain:
                counts[number] = jnp.int32(0)
            elif type(table) is Stored and table.buffer is self.buffers[number]:
                counts[number] = table.count
            else:
                by_length.setdefault(table.aval.shape[0], {})[number] = table
        for length, pending in by_length.items():
            conditions = [c for x in pending.values() for c in x.untouched.conditions]
            touched = self.listing(length, conditions)
            self.touched[length], new = storing.stored(touched, pending, self.buffers)
            self.buffers |= new
            counts |= dict.fromkeys(pending, touched.count)
        return {n: _Carried(counts[n], x.untouched.scalar) for n, x in tables.items()}


def _is_array(x: Any) -> bool:
    return not isinstance(x, Table)


def _operands(eqn: core.JaxprEqn, args: list[Any]) -> list[list[Any]]:
    """Returns what `jaxprs.rebuild` takes: constants, carry and scanned arrays."""
    if eqn.primitive.name == "cond":  # Its branches close over the other operands.
        return [args[:1], [], []]
    if eqn.primitive.name == "scan":
        return jaxprs.scan_operands(eqn, args)
    test, body, carry = jaxprs.while_operands(eqn, args)
    return [[*test, *body], carry, []]
