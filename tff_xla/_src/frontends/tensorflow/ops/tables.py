"""Lookup tables, whose numeric keys compile, and queues, which run stepwise."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import compat, errors
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.values import (
    Handle,
    Tensor,
    resources,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.data_movement import (
    broadcast,
    move,
    reshape,
)
from tff_xla._src.passes import effects


@dataclasses.dataclass(frozen=True, eq=False)
class _Table:
    """Keys and a row of values for each. Of equal keys, the last counts."""

    keys: Tensor
    values: Tensor

    @functools.cached_property
    def positions(self) -> dict[Hashable, int]:
        keys = tensors.static(self.keys, "a table that changes").tolist()
        return {key: i for i, key in enumerate(keys)}

    def only(self, positions: Iterable[int]) -> "_Table":
        chosen = np.fromiter(positions, np.int64)
        values = tensors.static(self.values, "a table that changes")
        return _Table(tensors.static(self.keys, "a table")[chosen], values[chosen])


@raw_rule(
    "AnonymousHashTable",
    "AnonymousMutableHashTable",
    "AnonymousMutableHashTableOfTensors",
    "HashTableV2",
    "MutableHashTableOfTensorsV2",
    "MutableHashTableV2",
    defaults={"shared_name": "", "value_shape": ()},
)
def _table(node: Node) -> Handle:
    keys = np.zeros(0, node["key_dtype"])
    values = np.zeros((0, *node["value_shape"]), node["value_dtype"])
    anonymous = node.op.startswith("Anonymous")
    return resources.allocate(_Table(keys, values), None if anonymous else node)


def _flat(table: _Table, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    keys = move(lambda _, x: x.reshape(-1), keys)
    shape = (keys.shape[0], *table.values.shape[1:])
    return keys, reshape(values, shape)


@raw_rule("InitializeTableV2", "LookupTableImportV2")
def _import(node: Node, table: Handle, keys: Tensor, values: Tensor) -> None:
    resources.write(table, _Table(*_flat(resources.read(table), keys, values)))


@raw_rule("LookupTableInsertV2")
def _insert(node: Node, handle: Handle, keys: Tensor, values: Tensor) -> None:
    table = resources.read(handle)
    pairs = zip((table.keys, table.values), _flat(table, keys, values), strict=True)
    joined = (move(lambda xp, *xs: xp.concatenate(xs), *pair) for pair in pairs)
    resources.write(handle, _Table(*joined))


@raw_rule("LookupTableRemoveV2")
def _remove(node: Node, handle: Handle, keys: Tensor) -> None:
    table = resources.read(handle)
    gone = set(tensors.static(keys, "the size of a table").ravel().tolist())
    kept = (i for key, i in table.positions.items() if key not in gone)
    resources.write(handle, table.only(kept))


@raw_rule("LookupTableSizeV2")
def _size(node: Node, table: Handle) -> np.int64:
    return np.int64(len(resources.read(table).positions))


@raw_rule("LookupTableExportV2", outputs=("keys", "values"))
def _export(node: Node, handle: Handle) -> tuple[Tensor, Tensor]:
    table = resources.read(handle)
    distinct = table.only(table.positions.values())
    return distinct.keys, distinct.values


@raw_rule("LookupTableFindV2")
def _find(node: Node, handle: Handle, keys: Tensor, default: Tensor) -> Tensor:
    table = resources.read(handle)
    shape = (*keys.shape, *table.values.shape[1:])
    if table.keys.shape[0] == 0:
        return broadcast(default, shape)
    rows: Any
    if keys.dtype == object or not compat.is_tracing():
        wanted = np.asarray(keys).ravel().tolist()
        rows = np.array([table.positions.get(key, -1) for key in wanted], np.int64)
        rows = rows.reshape(keys.shape)
    else:
        xp, (stored,) = tensors.namespace(table.keys)
        order, keys = xp.argsort(stored, stable=True), to_jax(keys)
        place = jnp.searchsorted(
            stored[order], keys, side="right", method="scan_unrolled"
        )
        rows = jnp.asarray(order)[jnp.maximum(place - 1, 0)]
        rows = jnp.where(jnp.asarray(stored)[rows] == keys, rows, -1)
    xp, (values, rows, default) = tensors.namespace(table.values, rows, default)
    found = rows.reshape(rows.shape + (1,) * (values.ndim - 1)) >= 0
    return xp.where(found, values[rows, ...], default)


@dataclasses.dataclass(frozen=True, eq=False)
class _Queue:
    """Elements, each a list of tensors, and how to pick the next."""

    elements: tuple[list[Tensor], ...]
    capacity: int
    generator: np.random.Generator | None


@raw_rule(
    "FIFOQueueV2",
    "RandomShuffleQueueV2",
    defaults={"capacity": -1, "seed": 0, "seed2": 0, "shared_name": ""},
)
def _queue(node: Node) -> Handle:
    if compat.is_tracing():
        raise errors.NotCompilableError("it uses a queue")
    seeds = [abs(node["seed"]), abs(node["seed2"])]
    generator = None
    if node.op.startswith("Random"):
        generator = np.random.default_rng(seeds if any(seeds) else None)
    return resources.allocate(_Queue((), node["capacity"], generator), node)


@raw_rule("QueueEnqueueV2", "QueueEnqueueManyV2")
def _enqueue(node: Node, handle: Handle, *components: Tensor) -> None:
    queue, new = resources.read(handle), [list(components)]
    if node.op == "QueueEnqueueManyV2":
        arrays = list(map(np.asarray, components))
        new = [[x[i, ...] for x in arrays] for i in range(len(arrays[0]))]
    elements = (*queue.elements, *new)
    effects.check(not 0 <= queue.capacity < len(elements), "The queue is full.")
    resources.write(handle, dataclasses.replace(queue, elements=elements))


@raw_rule("QueueDequeueV2")
def _dequeue(node: Node, handle: Handle) -> list[Tensor]:
    queue = resources.read(handle)
    effects.check(bool(elements := list(queue.elements)), "The queue is empty.")
    position = queue.generator.integers(len(elements)) if queue.generator else 0
    element = elements.pop(position)
    resources.write(handle, dataclasses.replace(queue, elements=tuple(elements)))
    return element


@raw_rule("QueueSizeV2")
def _queue_size(node: Node, queue: Handle) -> np.int32:
    return np.int32(len(resources.read(queue).elements))
