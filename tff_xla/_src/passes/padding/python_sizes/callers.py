"""Tells whose code is using a symbolic size, since they expect different things."""

import enum
import sys
from types import FrameType

from tff_xla._src.base import compat


class Caller(enum.Enum):
    """Who runs a frame."""

    AWARE = enum.auto()  # Knows that `==` on sizes means "certainly equal".
    LIBRARY = enum.auto()  # Hashes and prints sizes only to cache and to check them.
    USER = enum.auto()


_AWARE = frozenset({"jax", "jaxlib", "opt_einsum", "tff_xla"})
_LIBRARIES = frozenset(
    {"chex", "einops", "equinox", "flax", "haiku", "jaxtyping", "keras", "optax"}
)


def of(frame: FrameType | None) -> Caller:
    """Looks through the standard library, NumPy and `jax.tree`, which serve others."""
    trusting = Caller.AWARE
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = "builtins" if module in compat.TREE_MODULES else module.split(".")[0]
        if package in _AWARE:
            careless = frame.f_code.co_name in compat.NEED_TRUE_EQUALITY
            return Caller.LIBRARY if careless and package == "jax" else trusting
        if package in _LIBRARIES:
            return Caller.LIBRARY
        if package == "numpy":
            trusting = Caller.LIBRARY
        elif package not in sys.stdlib_module_names:
            return Caller.USER
        frame = frame.f_back
    return trusting
