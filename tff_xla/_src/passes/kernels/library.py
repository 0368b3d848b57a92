"""Loads the compiled kernels for this processor, and calls one from traced code."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
import pathlib
import zlib
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from tff_xla._src.base.types import ArrayLike, Shape

SWITCH = "TFF_XLA_KERNELS"
# As the switch names them, the least first.
INSTRUCTION_SETS = {"portable": "portable code", "avx2": "AVX2", "avx512": "AVX-512"}
_KERNELS = (
    "product",
    "sparse_product",
    "max_pool",
    "max_pool_gradient",
    "random_bits",
    "philox",
    "loop",
    "sort",
    "split",
    "buffers",
    "huge_pages",
)


@dataclasses.dataclass(frozen=True)
class Status:
    """Which kernels this process runs."""

    instruction_set: str | None  # `None` if they are off.
    text: str
    has_bfloat16: bool = False  # Whether the processor has instructions for it.
    is_missing: bool = False  # Whether they are off, and not by the user's choice.


@functools.cache
def status() -> Status:
    """Loads the kernels, the first time."""
    wanted = os.environ.get(SWITCH, "").strip().lower() or "avx512"
    if wanted in ("off", "0", "false"):
        return off(f"{SWITCH} is {wanted}.", is_missing=False)
    wanted = "avx512" if wanted in ("on", "1", "true") else wanted
    if wanted not in INSTRUCTION_SETS:
        choices = ", ".join(["off", *INSTRUCTION_SETS])
        raise ValueError(f"{SWITCH} is {wanted!r}, but must be one of {choices}.")
    try:
        names = list(INSTRUCTION_SETS)
        count = min(
            _load("portable").tff_xla_instruction_sets(), names.index(wanted) + 1
        )
        # An old compiler may have built only some.
        *_, name = filter(_path, names[:count])
        library = _load(name)
    except OSError as error:
        return off(f"{error}. With a C++ compiler, install tff_xla again to get them.")
    library.tff_xla_set_cores(cores())
    for kernel in _KERNELS:
        handler = jax.ffi.pycapsule(getattr(library, f"tff_xla_{kernel}"))
        jax.ffi.register_ffi_target(f"tff_xla_{kernel}", handler, platform="cpu")
    text = f"The CPU kernels use {INSTRUCTION_SETS[name]}."
    return Status(name, text, bool(library.tff_xla_has_bfloat16()))


def cores() -> int:
    """Counts the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):  # Only Linux has it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def off(cause: str, *, is_missing: bool = True) -> Status:
    return Status(None, f"The CPU kernels are off, since {cause}", False, is_missing)


def _path(name: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    return spec.origin if spec else None


def _load(name: str) -> ctypes.CDLL:
    if (path := _path(name)) is None:
        raise FileNotFoundError("they were not built")
    library = ctypes.CDLL(path)
    library.tff_xla_sources.restype = ctypes.c_uint32
    sources = sorted(pathlib.Path(__file__).with_name("csrc").glob("[!.]*.h"))
    checksum = zlib.crc32(b"".join(map(pathlib.Path.read_bytes, sources)))
    if library.tff_xla_sources() != checksum:
        raise OSError("their sources have changed since they were built")
    return library


def call(
    kernel: str,
    operands: Sequence[ArrayLike],
    shape: Shape,
    plan: Sequence[int],
    aliases: Mapping[int, int] | None = None,
    dtype: type = np.float32,
) -> jax.Array:
    """Returns a kernel's result. `csrc/plans.h` says what a `plan` is."""
    result = jax.ShapeDtypeStruct(shape, dtype)
    function = jax.ffi.ffi_call(
        f"tff_xla_{kernel}", result, input_output_aliases=dict(aliases or {})
    )
    return function(*operands, plan=np.array(plan, np.int32))
