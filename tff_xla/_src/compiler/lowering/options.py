"""Where and how to run the clients."""

import dataclasses

import jax

AXIS = "clients"  # The axis of the mesh over which the clients are spread.


@dataclasses.dataclass(frozen=True)
class Options:
    """All that a lowered plan depends on, besides the plan and its inputs."""

    mesh: jax.sharding.Mesh
    chunk_size: int | None  # The user's choice, if there is one.
    memory: int  # The bytes that a chunk may take on an accelerator.
    largest_chunk: int  # See `chunks`.
    on_cpu: bool  # Otherwise the clients run as on an accelerator.
    kernels: bool = False  # Whether our CPU kernels are there to be used.
    differentiable: bool = False  # Whether JAX may still transform the program.

    @property
    def rewrites(self) -> bool:
        """Rewrites flatten arrays, which would undo their sharding over other axes."""
        return self.on_cpu and len(self.mesh.axis_names) == 1

    @property
    def accelerator_forms(self) -> bool:
        """They too are only for a mesh with one axis."""
        return not self.on_cpu and len(self.mesh.axis_names) == 1

    @property
    def calls_kernels(self) -> bool:
        """Our kernels have no derivatives either."""
        return self.kernels and self.rewrites and not self.differentiable
