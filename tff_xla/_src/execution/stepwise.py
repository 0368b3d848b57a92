"""Runs one step on concrete values: the oracle, the debugger and the fallback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src import effects, errors, padding, sequences, structures
from tff_xla._src.client_data import per_client
from tff_xla._src.compiler import identities
from tff_xla._src.compiler.plan import Aggregate, Call, Reduce, Step, Var
from tff_xla._src.devices import multihost
from tff_xla._src.local_computation import LocalComputation

_OPS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def run(step: Step, env: dict[Var, Any], count: int) -> list[Any]:
    """Returns the outputs of `step`, for `count` clients."""
    if isinstance(step, Reduce):
        combine = (
            _stack if step.kind == "stack" else functools.partial(_fold, step.kind)
        )
        return [
            combine(var, per_client.members(env[var], count)) for var in step.inputs
        ]
    if isinstance(step, Aggregate):
        state = [env[var] for var in step.zero]
        for client in range(count):
            rest = own(step.members + step.accumulate_captured, env, client)
            state = _on_client(client, step.accumulate, [*state, *rest])
        return state
    with effects.turns.in_step(step.outputs):
        if step.per_client:
            return _map(step, env, count)
        return call(step.local_comp, own(step.inputs, env))


def _map(step: Call, env: dict[Var, Any], count: int) -> list[Any]:
    if step.local_comp.for_clients:
        return step.local_comp.for_clients([env[var] for var in step.inputs], count)
    rows = [
        _on_client(i, step.local_comp, own(step.inputs, env, i)) for i in range(count)
    ]
    return [
        per_client.HostData.of(var.type, [row[i] for row in rows])
        for i, var in enumerate(step.outputs)
    ]


def own(inputs: Sequence[Var], env: dict[Var, Any], client: int = 0) -> list[Any]:
    """Returns the atoms of `inputs` as one client has them."""
    values = (env[var] for var in inputs)
    return [
        x.member(client) if isinstance(x, per_client.PerClient) else x for x in values
    ]


def _on_client(
    client: int, local_comp: LocalComputation, values: list[Any]
) -> list[Any]:
    try:
        with effects.turns.on_client(client):
            return call(local_comp, values)
    except errors.CheckError as error:
        raise error.on_client(client).with_traceback(error.__traceback__) from None
    except Exception as error:
        error.add_note(f"It was raised by {local_comp.name} on client {client}.")
        raise


def call(local_comp: LocalComputation, values: list[Any]) -> list[Any]:
    """Runs a leaf once, on concrete atoms."""
    try:
        return [
            _concrete(value) for value in local_comp.function(list(map(local, values)))
        ]
    except errors.NotCompilableError as error:
        raise NotImplementedError(f"{local_comp.name} cannot run: {error}.") from error


def local(value: Any) -> Any:
    """Takes an array off the mesh, so that each operation runs once."""
    return (
        multihost.fetch(value) if isinstance(value, jax.Array | np.generic) else value
    )


def _concrete(value: Any) -> Any:
    if isinstance(value, sequences.Indexed):
        indices = np.arange(int(value.length), dtype=np.int32)
        value = sequences.Listed(map(value.element, indices))
    if isinstance(value, sequences.Listed):
        return value.restructure(lambda element: tuple(map(_concrete, element)))
    return np.array(value.cropped() if padding.is_padded(value) else value)


def _same_shapes(name: str, members: list[Any]) -> list[np.ndarray]:
    arrays = list(map(np.asarray, members))
    for client, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"`federated_{name}` needs one shape on all clients, but client 0 has "
                f"{structures.describe(arrays[0])} and client {client} has "
                f"{structures.describe(array)}. Pad or reduce them on the clients."
            )
    return arrays


def _fold(kind: str, var: Var, members: list[Any]) -> np.ndarray:
    arrays = _same_shapes(kind, members)
    identity = identities.of(kind, var.type.dtype)
    shape = arrays[0].shape if arrays else structures.empty_shape(var.type)
    total = np.full(shape, identity)
    op: Callable[..., Any] = _OPS[kind]
    with np.errstate(all="ignore"):
        for array in arrays:
            op(total, array.astype(total.dtype), out=total)
        return total.astype(var.type.dtype)


def _stack(var: Var, members: list[Any]) -> np.ndarray:
    if not members:
        shape = (0, *structures.empty_shape(var.type))
        return np.zeros(shape, structures.dtype_of(var.type))
    return np.stack(_same_shapes("stack", members))
