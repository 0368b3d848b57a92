"""What the processes of a mesh tell each other. All must call these in one order."""

import functools
import hashlib
import itertools
import json
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tff_xla._src.compiler import lowering
from tff_xla._src.runtime.devices import meshes
from tff_xla._src.values.sequences import columns

_HEADER = 128  # Bytes: a digest, a length, and the message if it is short.
_DIGEST, _LENGTH = 16, 8


@functools.lru_cache
def owners(mesh: Mesh) -> list[frozenset[int]]:
    """Returns the processes that hold each position along the clients' axis."""
    rows = np.moveaxis(mesh.devices, mesh.axis_names.index(lowering.AXIS), 0)
    return [frozenset(d.process_index for d in np.ravel(row)) for row in rows]


def shares(mesh: Mesh, count: int) -> list[tuple[range, int, frozenset[int]]]:
    """Cuts a cohort by host: each run of clients, its devices, and their processes."""
    runs = [(key, len(list(run))) for key, run in itertools.groupby(owners(mesh))]
    ends = np.cumsum([0, *(size for _, size in runs)]) * count // len(owners(mesh))
    return [
        (range(start, stop), size, processes)
        for (processes, size), start, stop in zip(runs, ends, ends[1:], strict=False)
    ]


def place(array: object, sharding: jax.NamedSharding) -> jax.Array:
    """As `device_put`, but each host reads only its own part of the array."""
    on_other_hosts = not getattr(array, "is_fully_addressable", True)
    if sharding.is_fully_addressable or on_other_hosts:
        return jax.device_put(array, sharding)
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, lambda i: whole[i])


@functools.partial(jax.jit, static_argnums=1)
def _replicated(array: jax.Array, mesh: Mesh) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, P()))


def fetch(array: object) -> np.ndarray:
    """Brings the whole of an array to every host."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        mesh = array.sharding.mesh  # type: ignore[attr-defined]
        exchange(mesh, f"read {array.dtype}{array.shape}")
        with meshes.exclusive(mesh), jax.enable_x64(True):
            array = _replicated(array, mesh)
    return np.asarray(array)


def rows(array: jax.Array, indices: np.ndarray) -> list[np.ndarray]:
    """As `fetch(array)[indices]`, but a CPU's rows are views of the devices' memory."""
    size, *rest = array.sharding.shard_shape(array.shape)
    if array.is_fully_addressable and tuple(rest) == array.shape[1:]:
        shards = {x.index[0].start or 0: x.data for x in array.addressable_shards}
        parts = [np.asarray(shards[start]) for start in sorted(shards)]
    else:
        size, parts = len(array), [fetch(array)]
    return [parts[i // size][i % size, ...] for i in indices.tolist()]


def fingerprint(*parts: bytes) -> str:
    """Returns a short name for some contents, the same in every process."""
    digest = hashlib.blake2b(digest_size=_DIGEST // 2)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def exchange(mesh: Mesh, subject: str, message: object = None) -> dict[int, Any]:
    """Returns each process's message, once all agree on what they are about to do.

    `subject` says what that is, after "is about to". A message is what JSON can hold.
    """
    digest = fingerprint(subject.encode()).encode()
    body = json.dumps(message).encode()
    headers = _gather(mesh, digest + len(body).to_bytes(_LENGTH) + body, _HEADER)
    if others := [p for p, header in headers.items() if not header.startswith(digest)]:
        raise RuntimeError(
            f"Host {jax.process_index()} is about to {subject}, but hosts {others} are "
            "not. All hosts must make the same calls in the same order, with the same "
            "server values and cohorts, and read the same client results."
        )
    start = _DIGEST + _LENGTH
    lengths = {p: int.from_bytes(h[_DIGEST:start]) for p, h in headers.items()}
    bodies = {p: header[start:] for p, header in headers.items()}
    if (longest := max(lengths.values())) > _HEADER - start:
        bodies = _gather(mesh, body, columns.power_of_two(longest))
    return {p: json.loads(bodies[p][:length]) for p, length in sorted(lengths.items())}


def _gather(mesh: Mesh, data: bytes, size: int) -> dict[int, bytes]:
    row = np.frombuffer(data[:size].ljust(size), np.uint8)
    rows = np.broadcast_to(row, (mesh.size, size))
    sharding = jax.NamedSharding(mesh, P(mesh.axis_names))
    with meshes.exclusive(mesh):
        table = _replicated(place(rows, sharding), mesh)
    pairs = zip(mesh.devices.flat, np.asarray(table), strict=True)
    return {device.process_index: row.tobytes() for device, row in pairs}
