"""Turns one atom of a call into the feed that a lowered plan reads it from."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from tff_xla._src import lowering, padding, sequences
from tff_xla._src.client_data import per_client
from tff_xla._src.compiler.plan import Var
from tff_xla._src.devices import meshes, multihost
from tff_xla._src.packing import assignments, buffers
from tff_xla._src.sequences import columns, pytrees


@dataclasses.dataclass(frozen=True)
class Request:
    """The sizes that a feed needs, and how to make it from `slots` and those."""

    needs: list[int]
    make: Callable[..., Any]


class InputBuilder:
    """Makes the feeds of one call. `name` keeps their sequences' sizes apart."""

    def __init__(
        self, assignment: assignments.Assignment, devices: meshes.Devices
    ) -> None:
        self._assignment, self._devices = assignment, devices
        self._dims = columns.Dims("clients")  # Tensors share sizes that agree.

    def request(self, var: Var, value: Any, name: str) -> Request:
        if not var.per_client:
            return self._shared(var, value, name)
        if isinstance(value, per_client.DeviceData):
            return Request([], functools.partial(self._moved, value, name))
        if isinstance(value, per_client.CohortView):
            if resident := buffers.resident(value.population_data, self._devices):
                return Request(
                    [], functools.partial(self._pointers, value, resident, name)
                )
            value = value.population_data.select(value.clients)
        if not isinstance(
            value, per_client.HostData
        ):  # An earlier call gave it to all.
            count = sum(map(len, self._assignment.per_device))
            value = per_client.HostData.of(var.type, per_client.members(value, count))
        return self._copied(value, name)

    def _shared(self, var: Var, value: Any, name: str) -> Request:
        if not isinstance(value, sequences.Listed) or not value.elements:
            return Request([], lambda _: pytrees.as_pytree(value))
        one = per_client.HostData.of(var.type, [value])
        layout = buffers.Layout(one, None, columns.Dims(name))

        def make(_: int, longest: int, *sizes: int) -> lowering.RaggedInput:
            packed = layout.pack(*sizes)
            return lowering.RaggedInput(
                packed, layout.starts, one.lengths, longest, (), True
            )

        return Request([len(value.elements), *layout.needs()], make)

    def _copied(self, value: per_client.HostData, name: str) -> Request:
        """Packs the clients for this call alone."""
        if not value.counts.any():
            return Request([], lambda _: lowering.StackedInput(pytrees.Unrolled()))
        is_sequence, whole = value.lengths is not None, self._devices.share_memory
        dims = columns.Dims(name) if is_sequence else self._dims
        layout = buffers.Layout(
            value, None if whole else self._assignment.per_device, dims
        )
        local = [jax.process_index() in p for p in multihost.owners(self._devices.mesh)]

        def make(slots: int, longest: int, *sizes: int) -> lowering.RaggedInput:
            return lowering.RaggedInput(
                layout.pack(*sizes, wanted=local),
                self._assignment.by_slot(slots, layout.starts),
                self._assignment.by_slot(slots, value.lengths) if is_sequence else None,
                longest,
                () if is_sequence else layout.axes[0],
                replicated=whole,
            )

        return Request([int(value.counts.max()), *layout.needs()], make)

    def _pointers(
        self,
        value: per_client.CohortView,
        resident: buffers.Resident,
        name: str,
        slots: int,
    ) -> lowering.RaggedInput:
        """Points at a cohort's data, which the devices already hold."""
        starts = self._assignment.by_slot(slots, resident.starts[value.clients])
        if value.lengths is None:
            whole = value.population_data.measured[0]
            measured = [m if isinstance(m, int) else m[value.clients] for m in whole]
            axes = self._dims.axes(_collapsed(measured))
            return lowering.RaggedInput(resident.columns, starts, None, 1, axes, True)
        if (renamed := resident.renamed.get(name)) is None:
            renamed = resident.renamed[name] = _renamed(resident.columns, name)
        lengths = self._assignment.by_slot(slots, value.lengths)
        return lowering.RaggedInput(
            renamed, starts, lengths, resident.longest, (), True
        )

    def _moved(
        self, flat_value: per_client.DeviceData, name: str, slots: int
    ) -> lowering.StackedInput:
        """Passes on what is on the devices, reordered if it was dealt otherwise."""
        value, axes = flat_value.value, None
        if padding.is_padded(value):
            sizes = zip(value.sizes, value.data.shape[1:], strict=True)
            measured = [
                n if s is None else multihost.fetch(s)[flat_value.places]
                for s, n in sizes
            ]
            axes = self._dims.axes(_collapsed(measured))
        elif isinstance(value, sequences.StackedSequence):
            element = _renamed(value.tree.unflatten(value.arrays), name)
            value = dataclasses.replace(value, tree=jax.tree.structure(element))
        sharding = jax.NamedSharding(self._devices.mesh, P(lowering.AXIS))
        if not np.array_equal(
            flat_value.places, self._assignment.places(slots)
        ) or not all(
            len(x) == slots * self._devices.count
            and (not x.size or x.sharding.is_equivalent_to(sharding, x.ndim))
            for x in jax.tree.leaves(value)
        ):
            value = _reordered(
                value, self._assignment.by_slot(slots, flat_value.places), sharding
            )
        # XLA replicates an empty array, whatever it is asked.
        value = jax.tree.map(
            lambda x: x if x.size else np.zeros(x.shape, x.dtype), value
        )
        return lowering.StackedInput(value, axes)


def _reordered(value: Any, rows: np.ndarray, sharding: Any) -> Any:
    mesh = sharding.mesh

    def on_mesh(x: Any) -> Any:
        if getattr(getattr(x, "sharding", None), "mesh", None) == mesh:
            return x
        return multihost.place(x, jax.NamedSharding(mesh, P()))

    if mesh.is_multi_process:
        multihost.exchange(
            mesh, f"move client values to {multihost.fingerprint(rows.tobytes())}"
        )
    with meshes.exclusive(mesh):
        return _take(jax.tree.map(on_mesh, value), on_mesh(rows), sharding)


@functools.partial(jax.jit, static_argnums=2)
def _take(value: Any, rows: Any, sharding: jax.NamedSharding) -> Any:
    taken = jax.tree.map(lambda array: array[rows], value)
    return jax.lax.with_sharding_constraint(taken, sharding)


def _collapsed(measured: list[Any]) -> list[Any]:
    """Replaces sizes that are all the same with that one size."""
    return [int(np.max(m)) if np.ptp(m) == 0 else m for m in measured]


def _renamed(tree: Any, prefix: str) -> Any:
    """Keeps the `Dim`s of one input apart from those of any other."""
    names: dict[padding.Dim, str] = {}

    def rename(dim: padding.Dim) -> padding.Dim:
        name = names.setdefault(dim, f"{prefix}/{len(names)}")
        return dataclasses.replace(dim, name=name)

    def visit(node: Any) -> Any:
        if not hasattr(node, "dims"):
            return node
        return dataclasses.replace(node, dims=tuple(d and rename(d) for d in node.dims))

    return jax.tree.map(visit, tree, is_leaf=lambda node: hasattr(node, "dims"))
