"""Runs one step on concrete values, client by client, without padding or compiling.

This is the fallback for what XLA cannot express, the way a call runs under
`jax.disable_jit`, and what `verify` compares the compiled program with.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src.base import errors
from tff_xla._src.compiler.planning import reductions
from tff_xla._src.compiler.planning.plan import Aggregate, Call, Reduce, Step, Var
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.passes import effects, padding, repairs
from tff_xla._src.runtime.client_data import pending, per_client
from tff_xla._src.runtime.client_data.per_client import HostData, PerClient, PlanValue
from tff_xla._src.runtime.devices import multihost
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import FlatValue

Env = dict[Var, PlanValue]
Values = list[FlatValue]

_OPS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def run(step: Step, env: Env, count: int) -> Sequence[PlanValue]:
    """Returns the outputs of `step`, for `count` clients."""
    if isinstance(step, Call) and (elsewhere := step.local_comp.elsewhere):
        inputs = [env[var] for var in step.inputs]
        with contextlib.suppress(errors.FailedElsewhereError):
            return elsewhere(inputs, count if step.per_client else None)
    env = {var: pending.read(env[var]) for var in step.inputs}
    if isinstance(step, Reduce):
        return [_reduce(step.kind, var, env[var], count) for var in step.inputs]
    if isinstance(step, Aggregate):
        state = own(step.zero, env)
        for client in range(count):
            rest = own(step.members + step.accumulate_captured, env, client)
            state = _on_client(client, step.accumulate, [*state, *rest])
        return state
    with effects.turns.in_step(step.outputs):
        if step.per_client:
            return _map(step, env, count)
        return call(step.local_comp, own(step.inputs, env))


def _map(step: Call, env: Env, count: int) -> Sequence[PlanValue]:
    comp = step.local_comp
    rows = [_on_client(i, comp, own(step.inputs, env, i)) for i in range(count)]
    return [
        HostData.of(var.type, [row[i] for row in rows])
        for i, var in enumerate(step.outputs)
    ]


def own(inputs: Sequence[Var], env: Env, client: int = 0) -> Values:
    """Returns the values of `inputs` as one client has them."""
    values = (pending.read(env[var]) for var in inputs)
    return [x.member(client) if isinstance(x, PerClient) else x for x in values]


def _on_client(client: int, local_comp: LocalComputation, values: Values) -> Values:
    try:
        with effects.turns.on_client(client):
            return call(local_comp, values)
    except errors.CheckError as error:
        raise error.on_client(client).with_traceback(error.__traceback__) from None
    except Exception as error:
        error.add_note(f"It was raised by {local_comp.name} on client {client}.")
        raise


def call(local_comp: LocalComputation, values: Values) -> Values:
    """Runs a local computation once, on concrete values."""
    repairs.repair_eager_convolutions()
    try:
        return list(map(_concrete, local_comp.function(list(map(local, values)))))
    except errors.NotCompilableError as error:
        raise NotImplementedError(f"{local_comp.name} cannot run: {error}.") from error


def local(x: FlatValue) -> FlatValue:
    """Takes an array off the mesh, so that each operation runs once."""
    return multihost.fetch(x) if isinstance(x, jax.Array | np.generic) else x


def _concrete(value: Any) -> FlatValue:
    """Evaluates a lazy sequence, and crops and copies each array to the host."""
    if isinstance(value, sequences.Indexed):
        indices = np.arange(int(value.length), dtype=np.int32)
        value = sequences.Listed(map(value.element, indices))
    if isinstance(value, sequences.Listed):
        return value.restructure(lambda element: tuple(map(_concrete, element)))
    return np.array(value.cropped() if padding.is_padded(value) else value)


def _reduce(kind: str, var: Var, value: PlanValue, count: int) -> np.ndarray:
    arrays = list(map(np.asarray, per_client.members(value, count)))
    shape = arrays[0].shape if arrays else structures.empty_shape(var.type)
    for client, array in enumerate(arrays):
        if array.shape != shape:
            raise ValueError(
                f"`federated_{kind}` needs one shape on all clients, but client 0 has "
                f"{structures.describe(arrays[0])} and client {client} has "
                f"{structures.describe(array)}. Pad or reduce them on the clients."
            )
    if kind == "stack":
        dtype = structures.dtype_of(var.type)
        return np.stack(arrays) if arrays else np.zeros((0, *shape), dtype)
    identity = reductions.identity(kind, var.type.dtype)

    def fold(terms: list[np.ndarray]) -> np.ndarray:
        if len(terms) > reductions.block_size(math.prod(shape)):
            half = len(terms) // 2
            terms = [fold(terms[:half]), fold(terms[half:])]
        total = np.full(shape, identity)
        for term in terms:
            _OPS[kind](total, term.astype(total.dtype), out=total)
        return total

    with np.errstate(all="ignore"):
        return fold(arrays).astype(var.type.dtype)
