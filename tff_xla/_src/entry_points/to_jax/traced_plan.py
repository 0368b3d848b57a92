"""A plan as a function of arrays alone: it assigns the clients inside the trace."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler import lowering
from tff_xla._src.compiler.lowering import RaggedInput, SlotTable, error_codes
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.plan import Plan, Var
from tff_xla._src.entry_points.to_jax import dtypes, packed
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import pytrees

Checks = list[tuple[Array, str]]  # What must be true, and the message if it is not.


@dataclasses.dataclass(frozen=True)
class Output:
    """One flat value of the result."""

    var: Var
    path: str
    stacked: bool  # Whether it has a row for each client.
    dtype: Any  # The variable's, as the caller's JAX has it; `None` unless numeric.


@dataclasses.dataclass(frozen=True)
class Program:
    """Takes the flat values of `inputs` for `count` clients, and the entropy."""

    plan: Plan
    inputs: Sequence[Var]
    outputs: Sequence[Output]
    count: int
    options: lowering.Options

    def __call__(
        self, lowered: lowering.Lowered, values: Sequence[PyTree], entropy: Array
    ) -> tuple[list[PyTree], Array | None]:
        """Returns the results, and the first failure if there are checks."""
        before: Checks = []
        after: Checks = []
        pairs = zip(self.inputs, values, strict=True)
        env = {var: _entered(var, value, before) for var, value in pairs}
        inputs, slot_table = {var: env[var] for var in self.plan.inputs}, None
        if any(map(plans.involves_clients, self.plan.steps)):
            own = [var for var in self.plan.inputs if var.per_client]
            slot_table = self._assignment([inputs[var] for var in own])
            smooth = self.options.differentiable
            inputs |= {var: _client_input(env[var], slot_table, smooth) for var in own}
        made, codes = lowered(
            lowering.Inputs(list(inputs.values()), slot_table, entropy)
        )
        for var, value in zip(self.plan.outputs, made, strict=True):
            if slot_table is not None and var.per_client and hasattr(value, "shape"):
                value = value[slot_table.places]  # From slots to the clients' order.
            env[var] = value
        results = [self._result(out, env[out.var], after) for out in self.outputs]
        codes = [
            *(lowered.require(*check) for check in before),
            *codes,
            *(lowered.require(*check) for check in after),
        ]
        return results, error_codes.earliest(codes) if codes else None

    def _assignment(self, values: Sequence[PyTree]) -> SlotTable:
        """Does in the trace what `packing.assignments` does on the host."""
        devices = self.options.mesh.shape[lowering.AXIS]
        slots = -(-self.count // devices)
        lengths = [x.lengths for x in values if getattr(x, "lengths", None) is not None]
        ranks = np.arange(devices * slots, dtype=np.int32).reshape(devices, slots)
        order = jnp.arange(self.count, dtype=np.int32)
        if lengths and not any(isinstance(s, plans.Aggregate) for s in self.plan.steps):
            # The longest first, in turns: even work, and chunks of similar length.
            ranks = ranks.reshape(slots, devices).T
            _, order = jax.lax.sort_key_val(-jnp.asarray(sum(lengths)), order)
        counts = (ranks < self.count).sum(1, np.int32)
        slot_of_rank = np.argsort(ranks.ravel())[: self.count].astype(np.int32)
        places = jnp.zeros_like(order).at[order].set(slot_of_rank)
        clients = order[np.minimum(ranks.ravel(), self.count - 1)]
        return SlotTable(clients, counts, places)

    def _result(self, out: Output, value: PyTree, checks: Checks) -> PyTree:
        if isinstance(value, pytrees.Static) and not out.stacked:
            return value
        if not hasattr(value, "shape"):
            raise NotImplementedError(
                f"`to_jax` returns arrays, but {out.path} holds a sequence, strings at "
                "the clients or a tensor whose size varies. Reduce it inside the "
                "computation, or call the computation itself."
            )
        if out.stacked and not out.var.per_client:
            value = jnp.broadcast_to(value, (self.count, *value.shape))
        value, fits = dtypes.convert(value, out.dtype)
        if fits is not None:
            message = f"{out.path} does not fit JAX's {out.dtype}. {dtypes.NEEDS_X64}"
            checks.append((fits, message))
        return value


def outputs(plan: Plan, type_spec: fl.Type) -> list[Output]:
    """Describes the flat values of a result of this type, for the caller's dtypes."""

    def parts(type_spec: fl.Type, path: str, stacked: bool) -> list[tuple[str, bool]]:
        if isinstance(type_spec, fl.FederatedType):
            return parts(type_spec.member, path, not type_spec.all_equal)
        if not isinstance(type_spec, fl.StructType):
            return [(path, stacked)]
        return [
            part
            for step, field in zip(structures.steps(type_spec), type_spec, strict=True)
            for part in parts(field, path + step, stacked)
        ]

    def dtype(var: Var) -> object:
        numbers = isinstance(var.type, fl.TensorType) and var.type.dtype.kind != "U"
        return jax.dtypes.canonicalize_dtype(var.type.dtype) if numbers else None

    pairs = zip(plan.outputs, parts(type_spec, "result", False), strict=True)
    return [Output(var, *part, dtype(var)) for var, part in pairs]


def _entered(var: Var, value: PyTree, checks: Checks) -> PyTree:
    """Gives a flat value its declared dtypes, and picks the rows of its cohort."""
    if isinstance(value, packed.Chosen):
        if not value.in_range:
            checks.append((value.rows >= 0, "A client's position is out of range."))
        value = _taken(value.flat_value, value.rows)

    def converted(array: Array, type_spec: fl.TensorType) -> jax.Array:
        result, fits = dtypes.convert(array, type_spec.dtype)
        if fits is not None:
            checks.append((fits, f"An argument does not fit its type, {type_spec}."))
        return result

    if isinstance(value, RaggedInput):
        types = structures.flat_types(getattr(var.type, "element", var.type))
        own = tuple(
            dataclasses.replace(column, rows=converted(column.rows, type_spec))
            for column, type_spec in zip(value.columns, types, strict=True)
        )
        return dataclasses.replace(value, columns=own)
    return converted(value, var.type) if hasattr(value, "shape") else value


def _taken(value: PyTree, rows: Array) -> PyTree:
    def take(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[rows], tree)

    if not isinstance(value, RaggedInput):
        return take(value)
    starts, lengths = take((value.starts, value.lengths))
    return dataclasses.replace(value, starts=starts, lengths=lengths)


def _client_input(value: PyTree, slot_table: SlotTable, differentiable: bool) -> PyTree:
    """Puts the clients' values in the order of their slots."""
    value = _taken(value, slot_table.clients)
    if not isinstance(value, RaggedInput):
        return lowering.StackedInput(value)
    return _Copied(value) if differentiable and value.lengths is not None else value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Copied:
    """An input from which each client gets a copy of its own elements alone.

    A derivative copies all that a local computation takes, which would otherwise be
    the columns of the whole cohort.
    """

    ragged: RaggedInput

    def specs(self) -> "_Copied":
        return _Copied(self.ragged.specs())

    def read(self, slot: jax.Array) -> sequences.StackedSequence:
        own, room = self.ragged.read(slot).open(), self.ragged.capacity
        stacked = jax.vmap(own.element)(jnp.arange(room, dtype=np.int32))
        return sequences.StackedSequence.of(stacked, own.length, room)
