"""What a device folds its clients' values into, and how the devices' are combined."""

import abc
import dataclasses
import functools
from collections.abc import Callable

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler.lowering import error_codes
from tff_xla._src.compiler.lowering.client_inputs import SlotTable
from tff_xla._src.compiler.lowering.local_calls import EffectScope, EffectSource, Env
from tff_xla._src.compiler.lowering.options import AXIS
from tff_xla._src.compiler.planning import reductions
from tff_xla._src.compiler.planning.plan import Aggregate, Aggregation, Reduce
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.passes.rows import SparseSum
from tff_xla._src.values import sequences
from tff_xla._src.values.sequences import columns

Members = list[PyTree]  # One client's values, or a row of them for each of a chunk.
Combined = tuple[list[PyTree], Array]  # The results, and an error code.


@dataclasses.dataclass(frozen=True)
class Device:
    """What the code of a pass may use on one device."""

    shared: Env  # The values that are the same for all clients.
    slot_table: SlotTable
    source: EffectSource
    blank: Callable[..., jax.Array] = jnp.zeros  # Makes rows that may hold anything.

    def scope(self, slot: Array) -> EffectScope:
        """Starts the scope of the client in a slot."""
        return EffectScope(self.source, columns.row(self.slot_table.clients, slot))


@dataclasses.dataclass(frozen=True)
class Added:
    """Stands for a member that the client's code has added to the sum by itself."""

    total: jax.Array


@dataclasses.dataclass
class Accumulator(abc.ABC):
    """Folds the members of one device's clients into a state, a pytree of arrays."""

    device: Device

    @abc.abstractmethod
    def start(self, members: Members) -> PyTree:
        """Returns the state for no clients, given the shapes of the members."""

    @abc.abstractmethod
    def add(self, state: PyTree, members: Members, slot: Array) -> PyTree:
        """Adds one client."""

    def add_chunk(self, state: PyTree, rows: Members, at: Array, real: Array) -> PyTree:
        """Adds the clients from slot `at` on, in the rows that `real` marks."""

        def add(state: PyTree, i: Array) -> PyTree:
            members = jax.tree.map(lambda x: columns.row(x, i), rows)
            return self.add(state, members, at + i)

        return self.device.source.loop(add, state, real.sum(dtype=np.int32), len(real))

    def start_totals(self, state: PyTree) -> PyTree:
        """Returns what `end_block` starts from, or `None` if it needs no blocks."""
        return None

    def end_block(self, totals: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """Moves what it can from the state into the totals, and returns both."""
        return totals, state

    def with_totals(self, totals: PyTree, state: PyTree) -> PyTree:
        """Returns the state after the last block."""
        return state

    @abc.abstractmethod
    def combine(self, state: PyTree) -> Combined:
        """Returns the result over all devices, by collectives."""


def of(step: Aggregation, device: Device) -> Accumulator:
    """Returns the accumulator for a step."""
    if isinstance(step, Aggregate):
        return Custom(device, step)
    return Stack(device) if step.kind == "stack" else Elementwise(device, step)


def over_devices(collective: Callable[..., PyTree], x: PyTree, **flags: bool) -> PyTree:
    """Applies a collective, unless there is one device: XLA then rejects some."""
    return x if lax.axis_size(AXIS) == 1 else collective(x, AXIS, **flags)


def _summed(state: list[PyTree]) -> PyTree:
    """Sums over the devices. The plain arrays share one collective."""
    plain = [x for x in state if not isinstance(x, SparseSum)]
    sums = iter(over_devices(lax.psum, plain))
    return [x.psum(AXIS) if isinstance(x, SparseSum) else next(sums) for x in state]


def _require_arrays(members: Members) -> None:
    if not all(isinstance(member, jax.ShapeDtypeStruct) for member in members):
        raise errors.NotCompilableError("its members are strings, or differ in size")


@dataclasses.dataclass
class Elementwise(Accumulator):
    """A sum, a minimum or a maximum."""

    step: Reduce

    def start(self, members: Members) -> PyTree:
        _require_arrays(members)
        kind = self.step.kind
        return [jnp.full(x.shape, reductions.identity(kind, x.dtype)) for x in members]

    def add(self, state: PyTree, members: Members, slot: Array) -> PyTree:
        op, pairs = reductions.OPS[self.step.kind], zip(state, members, strict=True)
        return [
            x.total if isinstance(x, Added) else op(total, x.astype(total.dtype))
            for total, x in pairs
        ]

    def add_chunk(self, state: PyTree, rows: Members, at: Array, real: Array) -> PyTree:
        def fold(x: jax.Array) -> jax.Array:
            identity = reductions.identity(self.step.kind, x.dtype)
            mask = lax.broadcast_in_dim(real, x.shape, [0])
            x = jnp.where(mask, x.astype(identity.dtype), identity)
            if self.step.kind == "sum":  # By default, a sum of int32 would be an int64.
                return jnp.sum(x, axis=0, dtype=x.dtype)
            return getattr(jnp, self.step.kind)(x, axis=0)

        return self.add(state, list(map(fold, rows)), at)

    def start_totals(self, state: PyTree) -> PyTree:
        rounds = any(jnp.issubdtype(x.dtype, jnp.inexact) for x in state)
        return state if rounds and self.step.kind == "sum" else None

    def end_block(self, totals: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        if totals is None:
            return totals, state
        sums = list(map(sequences.two_sum, totals, state))
        return [total for total, _ in sums], [lost for _, lost in sums]

    def with_totals(self, totals: PyTree, state: PyTree) -> PyTree:
        return state if totals is None else totals

    def combine(self, state: PyTree) -> Combined:
        if (kind := self.step.kind) == "sum":
            totals = _summed(state)
        elif self.device.source.differentiable:  # `pmin` and `pmax` have no derivative.
            totals = [getattr(lax.all_gather(x, AXIS), kind)(0) for x in state]
        else:
            totals = map(self._extreme, state)
        pairs = zip(totals, self.step.outputs, strict=True)
        return [x.astype(var.type.dtype) for x, var in pairs], error_codes.PASSED

    def _extreme(self, x: jax.Array) -> jax.Array:
        extreme = over_devices(lax.pmin if self.step.kind == "min" else lax.pmax, x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return extreme
        # Whether a collective passes NaN on depends on the platform.
        nan = over_devices(lax.pmax, jnp.isnan(x).astype(np.int32))
        return jnp.where(nan > 0, np.array(np.nan, x.dtype), extreme)


class Store(Accumulator):
    """Keeps each client's members, in its slot."""

    def start(self, members: Members) -> PyTree:
        slots, blank = len(self.device.slot_table.clients), self.device.blank
        return jax.tree.map(lambda x: blank((slots, *x.shape), x.dtype), members)

    def add(self, state: PyTree, members: Members, slot: Array) -> PyTree:
        put = functools.partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return jax.tree.map(put, state, members)

    def add_chunk(self, state: PyTree, rows: Members, at: Array, real: Array) -> PyTree:
        slots = at + jnp.arange(len(real), dtype=np.int32)
        return jax.tree.map(lambda a, x: a.at[slots].set(x, mode="drop"), state, rows)

    def combine(self, state: PyTree) -> Combined:
        gathered = over_devices(lax.all_gather, state, tiled=True)
        table = self.device.slot_table
        return [table.as_stack(x[table.places]) for x in gathered], error_codes.PASSED


class Stack(Store):
    """`federated_stack`."""

    def start(self, members: Members) -> PyTree:
        _require_arrays(members)
        return super().start(members)


@dataclasses.dataclass
class Custom(Accumulator):
    """`federated_aggregate`. Its state is the user's, and an error code."""

    step: Aggregate

    def start(self, members: Members) -> PyTree:
        if any(isinstance(v.type, fl.SequenceType) for v in self.step.zero):
            raise errors.NotCompilableError("its state holds a sequence")
        scope, shared = EffectScope(self.device.source), self.device.shared
        zero = [scope.evaluated(self.step, shared[var]) for var in self.step.zero]
        return zero, error_codes.PASSED

    def add(self, state: PyTree, members: Members, slot: Array) -> PyTree:
        rest = members + [self.device.shared[v] for v in self.step.accumulate_captured]
        return self._apply(self.device.scope(slot), self.step.accumulate, state, rest)

    def combine(self, state: PyTree) -> Combined:
        if lax.axis_size(AXIS) == 1:
            return state
        source, count = self.device.source, self.device.slot_table.counts[0]
        captured = [self.device.shared[var] for var in self.step.merge_captured]
        (parts, codes), counts = lax.all_gather((state, count), AXIS)

        # Idle devices go last, and their zeros are left out.
        _, order = lax.sort_key_val(counts == 0, lax.iota(np.int32, len(counts)))
        busy = jnp.sum(counts > 0, dtype=np.int32)

        def part(i: Array | int) -> PyTree:
            return jax.tree.map(lambda rows: columns.row(rows, order[i]), parts)

        def merge(total: PyTree, i: Array) -> PyTree:
            scope, rest = EffectScope(source, turn=i), [*part(i + 1), *captured]
            return self._apply(scope, self.step.merge, total, rest)

        first = part(0), error_codes.first_row(codes)
        return source.loop(merge, first, busy - 1, len(counts) - 1)

    def _apply(
        self, scope: EffectScope, comp: LocalComputation, state: PyTree, rest: Members
    ) -> PyTree:
        before, code = state
        results = scope.call(comp, [*before, *rest])
        after = [scope.evaluated(self.step, x) for x in results]
        if _layout(before) != _layout(after):
            cause = "its state grows, or holds changing strings"
            raise errors.NotCompilableError(cause)
        return after, error_codes.first(code, scope.error_code())


def _layout(tree: PyTree) -> object:
    arrays, structure = jax.tree.flatten(tree)
    return structure, [(array.shape, array.dtype) for array in arrays]
