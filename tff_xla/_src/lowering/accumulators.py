"""What a device folds its clients' values into, and how the devices' are combined."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import errors
from tff_xla._src.compiler import identities
from tff_xla._src.compiler.plan import Aggregate, Var
from tff_xla._src.local_computation import LocalComputation
from tff_xla._src.lowering import error_codes, local_calls
from tff_xla._src.lowering.client_inputs import AXIS, SlotTable
from tff_xla._src.sequences import columns


@dataclasses.dataclass(frozen=True)
class Device:
    """What an accumulator may use on one device."""

    shared: dict[Var, Any]
    slot_table: SlotTable
    source: local_calls.Source


class Accumulator(abc.ABC):
    """Folds a list of members for each client into a pytree of arrays."""

    @abc.abstractmethod
    def start(self, device: Device, members: Sequence[Any]) -> Any:
        """Returns the state for no clients, given the shapes of the members."""

    @abc.abstractmethod
    def add(self, device: Device, state: Any, members: Any, slot: Any) -> Any:
        """Adds one client."""

    def add_chunk(
        self, device: Device, state: Any, members: Any, first: Any, real: Any
    ) -> Any:
        """Adds the clients from slot `first` on, in the rows that `real` marks."""

        def add(state: Any, i: Any) -> Any:
            member = jax.tree.map(lambda rows: columns.row(rows, i), members)
            return self.add(device, state, member, first + i)

        return device.source.loop(add, state, real.sum(dtype=np.int32), len(real))

    @abc.abstractmethod
    def combine(self, device: Device, state: Any) -> tuple[Sequence[Any], Any]:
        """Returns the result over all devices, by collectives, and an error code."""


def over_devices(collective: Callable[..., Any], x: Any, **options: Any) -> Any:
    """Applies a collective, unless there is one device: XLA then rejects some."""
    return x if lax.axis_size(AXIS) == 1 else collective(x, AXIS, **options)


def _require_arrays(members: Sequence[Any]) -> None:
    if not all(isinstance(member, jax.ShapeDtypeStruct) for member in members):
        raise errors.NotCompilableError("its members are strings, or differ in size")


class Elementwise(Accumulator):
    """A sum, a minimum or a maximum."""

    def __init__(self, kind: str, dtypes: Sequence[Any]) -> None:
        self._kind, self._dtypes = kind, dtypes
        self._op = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}[kind]

    def start(self, device: Device, members: Sequence[Any]) -> Any:
        _require_arrays(members)
        return [jnp.full(x.shape, identities.of(self._kind, x.dtype)) for x in members]

    def add(self, device: Device, state: Any, members: Any, slot: Any) -> Any:
        pairs = zip(state, members, strict=True)
        return [self._op(total, x.astype(total.dtype)) for total, x in pairs]

    def add_chunk(
        self, device: Device, state: Any, members: Any, first: Any, real: Any
    ) -> Any:
        def fold(rows: Any) -> Any:
            identity = identities.of(self._kind, rows.dtype)
            mask = lax.broadcast_in_dim(real, rows.shape, [0])
            rows = jnp.where(mask, rows.astype(identity.dtype), identity)
            if self._kind == "sum":  # By default, a sum of int32 would be an int64.
                return jnp.sum(rows, axis=0, dtype=rows.dtype)
            return getattr(jnp, self._kind)(rows, axis=0)

        return self.add(device, state, list(map(fold, members)), first)

    def combine(self, device: Device, state: Any) -> tuple[Sequence[Any], Any]:
        if self._kind == "sum":
            totals = over_devices(lax.psum, state)
        elif device.source.differentiable:  # `pmin` and `pmax` have no derivatives.
            totals = [getattr(lax.all_gather(x, AXIS), self._kind)(0) for x in state]
        else:
            totals = map(self._pick, state)
        pairs = zip(totals, self._dtypes, strict=True)
        return [total.astype(dtype) for total, dtype in pairs], error_codes.PASSED

    def _pick(self, x: Any) -> Any:
        extreme = over_devices(lax.pmin if self._kind == "min" else lax.pmax, x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return extreme
        # Whether a collective passes NaN on depends on the platform.
        nan = over_devices(lax.pmax, jnp.isnan(x).astype(np.int32))
        return jnp.where(nan > 0, np.array(np.nan, x.dtype), extreme)


class Store(Accumulator):
    """Keeps each client's members, in its slot."""

    def start(self, device: Device, members: Sequence[Any]) -> Any:
        slots = len(device.slot_table.clients)
        return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), members)

    def add(self, device: Device, state: Any, members: Any, slot: Any) -> Any:
        def put(rows: Any, x: Any) -> Any:
            return lax.dynamic_update_index_in_dim(rows, x, slot, 0)

        return jax.tree.map(put, state, members)

    def add_chunk(
        self, device: Device, state: Any, members: Any, first: Any, real: Any
    ) -> Any:
        slots = first + jnp.arange(len(real), dtype=np.int32)
        return jax.tree.map(
            lambda a, x: a.at[slots].set(x, mode="drop"), state, members
        )

    def combine(self, device: Device, state: Any) -> tuple[Sequence[Any], Any]:
        gathered = over_devices(lax.all_gather, state, tiled=True)
        return [rows[device.slot_table.places] for rows in gathered], error_codes.PASSED


class Stack(Store):
    """`federated_stack`."""

    def start(self, device: Device, members: Sequence[Any]) -> Any:
        _require_arrays(members)
        return super().start(device, members)


class Custom(Accumulator):
    """`federated_aggregate`. Its state is the user's, and an error code."""

    def __init__(self, step: Aggregate) -> None:
        self._step = step

    def start(self, device: Device, members: Sequence[Any]) -> Any:
        if any(isinstance(v.type, fl.SequenceType) for v in self._step.zero):
            raise errors.NotCompilableError("its state holds a sequence")
        thread = device.source.thread()
        zero = [thread.evaluated(self._step, device.shared[v]) for v in self._step.zero]
        return zero, error_codes.PASSED

    def add(self, device: Device, state: Any, members: Any, slot: Any) -> Any:
        thread = device.source.thread(columns.row(device.slot_table.clients, slot))
        captured = [device.shared[var] for var in self._step.accumulate_captured]
        return self._apply(thread, self._step.accumulate, state, [*members, *captured])

    def combine(self, device: Device, state: Any) -> tuple[Sequence[Any], Any]:
        if lax.axis_size(AXIS) == 1:
            return state
        captured = [device.shared[var] for var in self._step.merge_captured]
        (parts, codes), counts = lax.all_gather(
            (state, device.slot_table.counts[0]), AXIS
        )

        # Idle devices go last, and their zeros are left out.
        _, order = lax.sort_key_val(counts == 0, lax.iota(np.int32, len(counts)))
        busy = jnp.sum(counts > 0, dtype=np.int32)

        def part(i: Any) -> Any:
            return jax.tree.map(lambda rows: columns.row(rows, order[i]), parts)

        def merge(total: Any, i: Any) -> Any:
            thread, rest = device.source.thread(draw=i), [*part(i + 1), *captured]
            return self._apply(thread, self._step.merge, total, rest)

        first = part(0), error_codes.first_row(codes)
        return device.source.loop(merge, first, busy - 1, len(counts) - 1)

    def _apply(
        self,
        thread: local_calls.EffectScope,
        local_comp: LocalComputation,
        state: Any,
        rest: Sequence[Any],
    ) -> Any:
        before, code = state
        after = [
            thread.evaluated(self._step, x)
            for x in thread.call(local_comp, [*before, *rest])
        ]
        if _layout(before) != _layout(after):
            raise errors.NotCompilableError(
                "its state grows, or holds changing strings"
            )
        return after, error_codes.first(code, thread.error_code())


def _layout(tree: Any) -> Any:
    arrays, structure = jax.tree.flatten(tree)
    return structure, [(array.shape, array.dtype) for array in arrays]
