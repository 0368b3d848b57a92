"""A client's code by rows, which also adds its tables to their sums."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_xla._src.base import dtypes, jaxprs
from tff_xla._src.base.types import Array, Arrays, PyTree
from tff_xla._src.passes.graph import Shape
from tff_xla._src.passes.kernels import buffers, placing
from tff_xla._src.passes.pipeline import Pass, Pipeline, standard_promotion
from tff_xla._src.passes.rows import choosing, interpreter, sums
from tff_xla._src.passes.rows.tables import Plain, Table
from tff_xla._src.passes.rows.touched import Touched
from tff_xla._src.passes.rows.untouched import Base, Untouched

TOUCHED_ROWS = Pass("touched_rows")

Totals = dict[int, jax.Array]  # Sums over the clients so far, by a result's number.
Written = dict[int, Touched]  # For some of those, the rows that may not be zero.


class _Scratch(NamedTuple):
    """What a device's clients hand on, besides their sums."""

    touched: dict[int, Touched]  # Only the memory of these two is used again.
    buffers: dict[int, jax.Array]
    shares: dict[int, jax.Array]  # See `sums.add_shares`.
    finite: dict[int, jax.Array]  # For each base, whether it is known to be finite.


@dataclasses.dataclass(frozen=True)
class Client:
    """A client's code that adds some of its results to their sums by itself."""

    _code: jaxprs.Traced
    _consts: Arrays
    start: Callable[[Pipeline], PyTree]  # Returns the scratch for the first client.
    _bases: Totals  # For each sum whose untouched rows are those of a base.
    summed: list[int]  # The numbers of those results.
    sparse: list[int]  # The same, for those whose untouched rows are zero.

    def zeros(self, like: Totals, pipeline: Pipeline) -> tuple[Totals, Written]:
        """Returns the sums for no clients, and the lists of their rows."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like.values()]
        zeros = buffers.new(shapes, pipeline, cleared=True)
        written = {i: sums.no_rows(len(like[i])) for i in self.sparse}
        return dict(zip(like, zeros, strict=True)), written

    def run(
        self,
        pipeline: Pipeline,
        slot: Array,
        totals: Totals,
        written: Written,
        scratch: PyTree,
    ) -> tuple[Arrays, Written, PyTree]:
        """Returns a client's results, with the new sums for those that are `summed`."""
        lists = {i: written.get(i) or sums.no_rows(len(x)) for i, x in totals.items()}
        args = jax.tree.leaves((slot, totals, lists, scratch))
        flat = pipeline.evaluate(self._code.jaxpr, args, self._consts)
        return jax.tree.unflatten(jax.tree.structure(self._code.out_shape), flat)

    def finish(self, totals: Totals, scratch: PyTree) -> Totals:
        """Returns the sums with what the clients have left untouched."""
        return totals | {
            i: sums.with_shares(totals[i], scratch.shares[i], base)
            for i, base in self._bases.items()
        }


def transformed(
    jaxpr: core.Jaxpr, consts: Arrays, summed: Collection[int]
) -> Client | None:
    """Returns a client's code by rows, or `None` if it has no table that allows it.

    `jaxpr` takes a slot. Of the results that are `summed`, only the sum is needed.
    """
    blocks = choosing.tables(jaxpr)
    while blocks:
        try:
            return _transformed(jaxpr, consts, summed, blocks)
        except interpreter.DeclinedError as declined:
            del blocks[declined.shape]
    return None


def _transformed(
    jaxpr: core.Jaxpr,
    consts: Arrays,
    summed: Collection[int],
    blocks: Mapping[Shape, int],
) -> Client:
    avals, results = jaxprs.avals(jaxpr.constvars), jaxprs.avals(jaxpr.outvars)
    bases = [i for i, x in enumerate(avals) if x.shape in blocks]
    bases = [i for i in bases if choosing.may_be_table(avals[i])]
    carried = [
        var
        for eqn in jaxprs.walk(jaxpr)
        for var in eqn.outvars
        if eqn.primitive.name in jaxprs.CONTROL_FLOW
        and getattr(var.aval, "shape", ()) in blocks
    ]
    numbers = {var: n for n, var in enumerate(dict.fromkeys(carried))}
    totals = {
        i: jax.ShapeDtypeStruct(x.shape, dtypes.accumulation_dtype(x.dtype))
        for i in summed
        if (x := results[i]).shape in blocks
    }
    shared: Totals = {}

    def start(pipeline: Pipeline) -> _Scratch:
        touched = {s[0]: Touched.empty(s[0], block) for s, block in blocks.items()}
        shapes = [
            jax.ShapeDtypeStruct((len(touched[x.shape[0]].rows), *x.shape[1:]), x.dtype)
            for x in jaxprs.avals(numbers)
        ]
        empty = dict(enumerate(buffers.new(shapes, pipeline, cleared=False)))
        shares = {i: jnp.zeros(x.shape[0], x.dtype) for i, x in totals.items()}
        finite = {i: _is_finite(consts[i], pipeline) for i in bases}
        return _Scratch(touched, empty, shares, finite)

    def client(slot: Array, totals: Totals, lists: Written, old: _Scratch) -> PyTree:
        touched = {length: x.cleared() for length, x in old.touched.items()}
        rows = interpreter.Interpreter(frozenset(blocks), numbers, touched, old.buffers)
        given: list[Any] = list(consts)
        for i in bases:
            given[i] = Plain(avals[i], Untouched(Base(consts[i], old.finite[i])))
        outputs = jaxprs.interpret(jaxpr, [slot], rows.rule, given)
        shares, written = dict(old.shares), {}
        for i, total in totals.items():
            table, length = outputs[i], len(total)
            if (rest := _summable(table, total)) is None:
                outputs[i] = total + jnp.asarray(rows.whole(table), total.dtype)
                continue
            own = rows.listing(length, [*rest.conditions, sums.condition(rest)])
            if rest.base:
                shared[i] = rest.base.array
                own, shares[i] = sums.add_shares(own, rest, shares[i])
                own, (outputs[i], _) = sums.add(own, table, total, None)
            else:
                own, (outputs[i], written[i]) = sums.add(own, table, total, lists[i])
            rows.touched[length] = own
        outputs = list(map(rows.whole, outputs))
        new = _Scratch(rows.touched, rows.buffers, shares, old.finite)
        return outputs, written, new

    def arguments() -> PyTree:
        lists = {i: sums.no_rows(x.shape[0]) for i, x in totals.items()}
        return np.int32(0), lists, start(Pipeline())

    with standard_promotion():
        slot, lists, scratch = jax.eval_shape(arguments)
        code, own = jaxprs.trace(client, slot, totals, lists, scratch)
    return Client(code.pruned(), own, start, shared, [*totals], [*code.out_shape[1]])


def _summable(table: Any, total: jax.Array) -> Untouched | None:
    """Returns the untouched rows of a result, if a sum can take them all at once."""
    rest = table.untouched if isinstance(table, Table) else None
    scaled = rest and rest.base and rest.scalar is not None
    # Each client rounds its product to 16 bits, so the base cannot be factored out.
    return None if scaled and table.aval.dtype != total.dtype else rest


def _is_finite(x: jax.Array, pipeline: Pipeline) -> jax.Array:
    """Tests by a sum, which is fastest.

    If that overflows, the clients needlessly compute all rows, with the same result.
    """
    total = functools.partial(jnp.sum, dtype=dtypes.accumulation_dtype(x.dtype))
    return jnp.isfinite(placing.fused(total, x, pipeline))
