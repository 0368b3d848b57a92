"""How many clients a device runs at once."""

import dataclasses
import math
from typing import Any

import jax

from tff_xla._src import batching, effects, jaxprs
from tff_xla._src.types import Jaxpr

_TINY = 2**17  # Bytes. Below this, a CPU spends its time starting operations.


@dataclasses.dataclass(frozen=True)
class Options:
    """Where and how to run the clients."""

    mesh: jax.sharding.Mesh
    chunk_size: int | None  # The user's choice, if there is one.
    memory: int  # The bytes that a chunk may take on an accelerator.
    largest_chunk: int
    on_cpu: bool  # Otherwise the clients run as on an accelerator.
    differentiable: bool = False  # Whether JAX may still transform the program.

    @property
    def rewrites(self) -> bool:
        """Rewrites flatten arrays, which would undo their sharding over other axes."""
        return self.on_cpu and len(self.mesh.axis_names) == 1


def size(client: Jaxpr, slots: int, options: Options) -> int:
    """Returns the size of a chunk of clients that each run `client`."""
    if client.effects or effects.calls_host(client):
        return 1  # Under `vmap`, a callback would also fire for padding.
    most = min(slots, options.largest_chunk)
    if options.chunk_size is not None:
        return min(options.chunk_size, most)
    if options.on_cpu:
        return most if _bytes_touched(client) < _TINY else 1
    fitting = options.memory // max(batching.peak_bytes(client, [True]), 1)
    count = math.ceil(slots / max(min(fitting, most), 1))
    return math.ceil(slots / count)  # Chunks of one size leave the fewest rows spare.


def _bytes_touched(jaxpr: Jaxpr) -> int:
    avals: Any = (var.aval for eqn in jaxprs.walk(jaxpr) for var in eqn.outvars)
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)
