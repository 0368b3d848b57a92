"""Where and how to run the clients."""

import dataclasses

import jax

from tff_xla._src.passes import targets
from tff_xla._src.passes.pipeline import Pass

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
    switched_off: frozenset[str] = frozenset()  # The names of compiler passes.

    @property
    def passes(self) -> tuple[Pass, ...]:
        """The compiler passes for these devices, in order."""
        target = targets.choose(
            on_cpu=self.on_cpu,
            kernels=self.kernels,
            differentiable=self.differentiable,
            mesh_axes=len(self.mesh.axis_names),
        )
        return tuple(each for each in target if each.name not in self.switched_off)

    @property
    def calls_kernels(self) -> bool:
        """Whether any of those is only for a CPU that has our kernels."""
        return self.passes != dataclasses.replace(self, kernels=False).passes
