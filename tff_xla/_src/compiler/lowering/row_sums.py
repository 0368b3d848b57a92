"""The loop over a device's clients, where they add rows of tables to their sums."""

from collections.abc import Callable, Sequence
from typing import Self

import jax

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Array, Arrays, PyTree
from tff_xla._src.compiler.lowering.accumulators import Added
from tff_xla._src.compiler.lowering.local_calls import EffectSource
from tff_xla._src.compiler.planning.plan import Aggregation, Reduce
from tff_xla._src.passes import rows
from tff_xla._src.passes.pipeline import Pipeline

Add = Callable[[PyTree, PyTree, Array], PyTree]  # Takes a carry, results and a slot.
Members = dict[int, tuple[int, int]]  # The aggregation and the member, by a result.


class RowSums:
    """Runs a client's code after `passes.rows`.

    The first part of a carry has the aggregations' states, as the first part of a
    client's results has their members.
    """

    def __init__(
        self, code: rows.Client, members: Members, shapes: PyTree, pipeline: Pipeline
    ) -> None:
        self._code, self._pipeline = code, pipeline
        self._members = {number: members[number] for number in code.summed}
        self._tree = jax.tree.structure(shapes)

    @classmethod
    def of(
        cls,
        client: jaxprs.Traced,
        consts: Arrays,
        steps: Sequence[Aggregation],
        pipeline: Pipeline,
    ) -> Self | None:
        """Returns the loop, or `None` if the pass leaves `client` as it is."""
        if rows.TOUCHED_ROWS not in pipeline.passes:
            return None
        leaves, tree = jax.tree.flatten(client.out_shape)
        numbers = jax.tree.unflatten(tree, range(len(leaves)))[0]
        members = {
            number: (i, j)
            for i, step in enumerate(steps)
            if isinstance(step, Reduce) and step.kind == "sum"
            for j, number in enumerate(numbers[i])
            if isinstance(number, int)
        }
        code = rows.transformed(client.jaxpr, consts, members)
        if code and pipeline.use(rows.TOUCHED_ROWS):
            return cls(code, members, client.out_shape, pipeline)
        return None

    def start(self, carry: PyTree) -> PyTree:
        """Returns the first carry, with lists of the sums' rows as a last part."""
        totals, written = self._code.zeros(self._totals(carry), self._pipeline)
        return *self._with(totals, carry), written

    def run(
        self,
        source: EffectSource,
        add: Add,
        carry: PyTree,
        first: Array,
        length: Array,
        most: int,
    ) -> PyTree:
        """Adds `length` clients from the slot `first` on. They are at most `most`."""
        code, pipeline = self._code, self._pipeline

        def step(both: PyTree, i: Array) -> PyTree:
            (*carry, written), scratch = both
            totals, slot = self._totals(carry), first + i
            flat, written, scratch = code.run(pipeline, slot, totals, written, scratch)
            marked = [Added(x) if n in totals else x for n, x in enumerate(flat)]
            results = jax.tree.unflatten(self._tree, marked)
            return (*add(carry, results, slot), written), scratch

        carry, scratch = source.loop(step, (carry, code.start(pipeline)), length, most)
        return self._with(code.finish(self._totals(carry), scratch), carry)

    def finish(self, carry: PyTree) -> PyTree:
        """Returns the last carry without those lists, which join their sums."""
        totals, lists = self._totals(carry), carry[-1].items()
        return self._with(
            {n: rows.SparseSum(totals[n], x) for n, x in lists}, carry[:-1]
        )

    def _totals(self, carry: PyTree) -> dict[int, jax.Array]:
        return {number: carry[0][i][j] for number, (i, j) in self._members.items()}

    def _with(self, totals: dict[int, PyTree], carry: PyTree) -> PyTree:
        states = list(carry[0])
        for number, total in totals.items():
            i, j = self._members[number]
            states[i] = [*states[i][:j], total, *states[i][j + 1 :]]
        return states, *carry[1:]
