"""XLA's options for a program with a pass over the clients.

An option belongs here only if the differential search passes with it on each JAX that
we support, so an untested JAX gets none. `xla_cpu_copy_insertion_use_region_analysis`
does not pass: it miscompiles nested loops.
"""

import jax

from tff_xla._src import compat, jaxprs
from tff_xla._src.devices import meshes
from tff_xla._src.types import Jaxpr

_SMALL = 2**22  # Multiplications in one matrix product.


def compiler_options(jaxpr: Jaxpr, devices: meshes.Devices) -> dict[str, bool | str]:
    """Returns the options with which to compile `jaxpr`."""
    options: dict[str, bool | str] = {}
    if not (compat.is_tested() and devices.options.on_cpu):
        return options
    if devices.fill_cores:
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if max(map(jaxprs.multiplications, jaxprs.walk(jaxpr)), default=0) <= _SMALL:
        # XLA's library gives each product to other threads, which pays only if large.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return options


def untuned(devices: meshes.Devices) -> str | None:
    """Tells why XLA's options or flags for a CPU are off, if any are."""
    if not devices.options.on_cpu or (devices.fuses_loops and compat.is_tested()):
        return None
    if compat.is_tested():
        return (
            "XLA's flags are not tuned, since JAX had started before the first "
            "context. Create the context first, for faster small models."
        )
    return (
        f"XLA's options and flags are not tuned, since JAX {jax.__version__} is newer "
        f"than the tested {compat.TESTED}."
    )
