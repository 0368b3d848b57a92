"""XLA's options for a program with a pass over the clients.

An option belongs here only if the differential search passes with it on each JAX that
we support. `xla_cpu_copy_insertion_use_region_analysis` does not: it miscompiles
nested loops.
"""

from typing import Any

import jax

from tff_xla._src import jaxprs
from tff_xla._src.devices import meshes

# XLA refuses an option that it no longer has, and these only buy speed.
_TRIED = jax.__version_info__ < (0, 13)
_SMALL = 2**22  # Multiplications in one matrix product.


def compiler_options(jaxpr: jaxprs.Jaxpr, where: meshes.Devices) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if not (_TRIED and where.options.on_cpu):
        return options
    equations = list(jaxprs.walk(jaxpr))
    if where.fill_cores:
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if max(map(jaxprs.multiplications, equations), default=0) <= _SMALL:
        # XLA's library hands each product to other threads, which pays only if large.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return options
