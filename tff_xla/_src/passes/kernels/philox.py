"""TensorFlow's random draws. XLA compiles some twenty kernels for each one."""

import math

import jax
import numpy as np

from tff_xla._src.base.types import Shape
from tff_xla._src.passes.kernels import library
from tff_xla._src.passes.pipeline import Rewrite

_KINDS = ("bits", "uniform", "normal", "truncated_normal")
_ELEMENTS_PER_THREAD = 2**15


def _draw(stream: jax.Array, *, kind: str, shape: Shape, dtype: np.dtype) -> jax.Array:
    plan = [_KINDS.index(kind), int(math.prod(shape)) // _ELEMENTS_PER_THREAD]
    return library.call("philox", [stream], shape, plan, dtype=dtype.type)


PHILOX = Rewrite("philox_kernel", {"tff_xla_philox": _draw})
