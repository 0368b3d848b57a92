"""Says once that a program on a CPU lacks the kernels or the tuning that it needs."""

import functools
import warnings

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Jaxpr
from tff_xla._src.runtime.devices import kernel_check, meshes
from tff_xla._src.runtime.execution import xla_options

_LARGE_PRODUCT = 2**20  # Multiplications.
_MANY_CLIENTS = 100  # With fewer, a small model's round is over too soon to matter.


def warn(jaxpr: Jaxpr, devices: meshes.Devices, slots: int) -> None:
    """Takes a program with a pass over so many slots."""
    if not devices.options.on_cpu:
        return
    product = max(map(jaxprs.multiplications, jaxprs.walk(jaxpr)), default=0)
    if product >= _LARGE_PRODUCT:
        if (status := kernel_check.status()).is_missing:
            _once(status.text)
    elif slots >= _MANY_CLIENTS and (cause := xla_options.untuned(devices)):
        _once(cause)


@functools.cache
def _once(cause: str) -> None:
    message = f"This computation runs more slowly than it could. {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
