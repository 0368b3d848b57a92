"""Turns one flat value of a call into the input that a lowered plan reads."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler import lowering
from tff_xla._src.compiler.lowering import RaggedInput, StackedInput, short_clients
from tff_xla._src.compiler.planning.plan import Var
from tff_xla._src.passes import padding, targets
from tff_xla._src.runtime.client_data import per_client
from tff_xla._src.runtime.client_data.per_client import CohortView, DeviceData, HostData
from tff_xla._src.runtime.devices import meshes, multihost
from tff_xla._src.runtime.packing import buffers, cohort_bounds
from tff_xla._src.runtime.packing.assignments import Assignment
from tff_xla._src.values import sequences
from tff_xla._src.values.sequences import columns, pytrees


@dataclasses.dataclass(frozen=True)
class Request:
    """The sizes that an input needs, and how to make it once they are chosen."""

    needs: list[int]
    make: Callable[..., PyTree]  # Takes the number of slots, then a size for each need.


class InputBuilder:
    """Makes the inputs of one call."""

    def __init__(self, assignment: Assignment, devices: meshes.Devices) -> None:
        self._assignment, self._devices = assignment, devices
        self._dims = columns.Dims("clients")  # Tensors share sizes that agree.

    def request(self, var: Var, value: per_client.PlanValue, name: str) -> Request:
        """`name` keeps the varying sizes of this input apart from those of others."""
        if not var.per_client:
            return self._shared(var, value, name)
        if isinstance(value, DeviceData):
            return Request([], functools.partial(self._moved, value, name))
        if isinstance(value, CohortView) and (
            resident := buffers.resident(value.population_data, self._devices)
        ):
            return Request([], functools.partial(self._pointers, value, resident, name))
        count = sum(map(len, self._assignment.per_device))
        return self._copied(per_client.to_host(value, var.type, count), name)

    def _shared(self, var: Var, value: per_client.PlanValue, name: str) -> Request:
        """Passes a value that does not vary by client. A sequence is packed."""
        if not isinstance(value, sequences.Listed) or not value.elements:
            return Request([], lambda _: pytrees.as_pytree(value))
        one = HostData.of(var.type, [value])
        layout = buffers.Layout(one, None, columns.Dims(name))

        def make(_: int, room: int, *sizes: int) -> RaggedInput:
            # Hosts compare these bytes.
            packed = layout.pack(*sizes, cleared=self._devices.mesh.is_multi_process)
            capacity = _capacity(one, room)
            return RaggedInput(packed, layout.starts, one.lengths, capacity, (), True)

        return Request([_room(one), *layout.needs()], make)

    def _copied(self, value: HostData, name: str) -> Request:
        """Packs the clients for this call alone."""
        if not value.counts.any():
            return Request([], lambda _: StackedInput(pytrees.Unrolled()))
        is_sequence, whole = value.lengths is not None, self._devices.share_memory
        dims = columns.Dims(name) if is_sequence else self._dims
        groups = None if whole else self._assignment.per_device
        layout = buffers.Layout(value, groups, dims)
        local = [jax.process_index() in p for p in multihost.owners(self._devices.mesh)]

        def make(slots: int, room: int, *sizes: int) -> RaggedInput:
            capacity = _capacity(value, room)
            mean = value.counts.mean()
            return RaggedInput(
                layout.pack(*sizes, wanted=local),
                self._assignment.by_slot(slots, layout.starts),
                self._assignment.by_slot(slots, value.lengths) if is_sequence else None,
                capacity,
                () if is_sequence else layout.axes[0],
                replicated=whole,
                smaller_capacities=short_clients.capacities(capacity, mean, len(value)),
            )

        return Request([_room(value), *layout.needs()], make)

    def _pointers(
        self, value: CohortView, resident: buffers.Resident, name: str, slots: int
    ) -> RaggedInput:
        """Points at a cohort's data, which the devices already hold."""
        starts = self._assignment.by_slot(slots, resident.starts[value.clients])
        if value.lengths is None:
            whole = value.population_data.measured[0]
            measured = [m if isinstance(m, int) else m[value.clients] for m in whole]
            axes = self._dims.axes(_collapsed(measured))
            return RaggedInput(resident.columns, starts, None, 1, axes, True)
        key = _, bounds = name, resident.bounds.bounds(value.clients)
        if (renamed := resident.renamed.get(key)) is None:
            own = tuple(
                cohort_bounds.narrowed(c, dict(bounds)) for c in resident.columns
            )
            renamed = resident.renamed[key] = _renamed(own, name)
        lengths = self._assignment.by_slot(slots, value.lengths)
        capacity = resident.bounds.capacity(value.clients)
        wanted = targets.ONE_LENGTH in self._devices.options.passes
        return RaggedInput(
            renamed,
            starts,
            lengths,
            capacity,
            (),
            replicated=True,
            one_length=wanted and resident.bounds.one_length,
            smaller_capacities=short_clients.capacities(
                capacity, resident.bounds.mean, len(value.clients)
            ),
            mean_size=resident.bounds.mean_size,
        )

    def _moved(self, data: DeviceData, name: str, slots: int) -> StackedInput:
        """Passes on what is on the devices, reordered if it lies in other slots."""
        value, axes = data.value, None
        if padding.is_padded(value):
            sizes = zip(value.sizes, value.data.shape[1:], strict=True)
            measured = [
                n if s is None else multihost.fetch(s)[data.places] for s, n in sizes
            ]
            axes = self._dims.axes(_collapsed(measured))
        elif isinstance(value, sequences.StackedSequence):
            element = _renamed(value.tree.unflatten(value.arrays), name)
            value = dataclasses.replace(value, tree=jax.tree.structure(element))
        sharding = _by_slot(self._devices.mesh)
        if not np.array_equal(data.places, self._assignment.places(slots)) or not all(
            len(x) == slots * self._devices.count
            and (not x.size or x.sharding.is_equivalent_to(sharding, x.ndim))
            for x in jax.tree.leaves(value)
        ):
            rows = self._assignment.by_slot(slots, data.places)
            value = _reordered(value, rows, self._devices.mesh)
        # XLA replicates an empty array, whatever it is asked.
        value = jax.tree.map(
            lambda x: x if x.size else np.zeros(x.shape, x.dtype), value
        )
        return StackedInput(value, axes)


def _room(value: HostData) -> int:
    return min(int(value.counts.max()), sequences.LEAST_CAPACITY)


def _capacity(value: HostData, room: int) -> int:
    """Returns a bound on the lengths. `room` may be left over from an earlier call.

    A large capacity can become a batch's bound, so it depends on this call alone.
    """
    capacity, longest = sequences.LEAST_CAPACITY, value.counts.max()
    if longest <= capacity:
        return min(room, capacity)
    while capacity < longest:
        capacity *= 4
    return capacity


def _by_slot(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, jax.P(lowering.AXIS))


def _reordered(value: PyTree, rows: np.ndarray, mesh: Mesh) -> PyTree:
    """Returns these rows of each array, sharded over the clients' axis."""

    def on_mesh(x: Array) -> Array:
        if getattr(getattr(x, "sharding", None), "mesh", None) == mesh:
            return x
        return multihost.place(x, NamedSharding(mesh, jax.P()))

    if mesh.is_multi_process:
        places = multihost.fingerprint(rows.tobytes())
        multihost.exchange(mesh, f"move client values to {places}")
    with meshes.exclusive(mesh):
        return _take(jax.tree.map(on_mesh, value), on_mesh(rows), mesh)


@functools.partial(jax.jit, static_argnums=2)
def _take(value: PyTree, rows: Array, mesh: Mesh) -> PyTree:
    taken = jax.tree.map(lambda array: array[rows], value)
    return jax.lax.with_sharding_constraint(taken, _by_slot(mesh))


def _collapsed(measured: per_client.Measured) -> per_client.Measured:
    """Replaces sizes that are all the same with that one size."""
    return [int(np.max(m)) if np.ptp(m) == 0 else m for m in measured]


def _renamed(tree: PyTree, prefix: str) -> PyTree:
    """Keeps the `Dim`s of one input apart from those of any other."""
    names: dict[padding.Dim, str] = {}

    def rename(dim: padding.Dim) -> padding.Dim:
        name = names.setdefault(dim, f"{prefix}/{len(names)}")
        return dataclasses.replace(dim, name=name)

    def visit(node: PyTree) -> PyTree:
        if not hasattr(node, "dims"):
            return node
        return dataclasses.replace(node, dims=tuple(d and rename(d) for d in node.dims))

    return jax.tree.map(visit, tree, is_leaf=lambda node: hasattr(node, "dims"))
