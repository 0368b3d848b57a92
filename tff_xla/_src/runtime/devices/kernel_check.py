"""Keeps the CPU kernels on a JAX that is newer than we have tested, if they are right.

XLA's interface to them is stable, but the passes that call them read JAX's primitives.
So a step of training runs once with those passes, and once without.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.passes import kernels, targets
from tff_xla._src.passes.pipeline import Pipeline

_SHAPES = (4, 8, 8, 8), (3, 3, 8, 16), (256, 64)  # Large enough for the kernels.


def status() -> kernels.Status:
    """Tells which kernels the contexts of this process use."""
    loaded = kernels.status()
    if compat.is_tested() or not loaded.instruction_set or _agree():
        return loaded
    return kernels.off(
        f"they failed a check on JAX {jax.__version__}. To get them, install a newer "
        f"tff_xla, or JAX {compat.TESTED}."
    )


def _step(x: jax.Array, *weights: jax.Array) -> list[jax.Array]:
    """It computes only whole numbers, which are exact in any order."""

    def loss(weights: tuple[jax.Array, ...]) -> jax.Array:
        layout, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        h = lax.conv_general_dilated(x, weights[0], (1, 1), "SAME", None, None, layout)
        h = lax.reduce_window(jax.nn.relu(h), -np.inf, lax.max, window, window, "VALID")
        kept = jax.random.bernoulli(jax.random.key(0), np.float32(0.5), h.shape)
        h = jnp.where(kept, h, 0).reshape(len(x), -1) @ weights[1]
        return jnp.maximum(h, 1).sum()

    pairs = zip(weights, jax.grad(loss)(weights), strict=True)
    return [jnp.sort(w - 2 * g, 0) for w, g in pairs]


@functools.cache
def _agree() -> bool:
    rng = np.random.default_rng(0)
    args = [rng.integers(-1, 2, shape).astype(np.float32) for shape in _SHAPES]

    def run(fn: Any) -> Any:
        return jax.jit(fn).lower(*args).compile()(*args)

    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            traced, consts = jaxprs.trace(_step, *args)
            pipeline = Pipeline(targets.CPU_WITH_KERNELS)
            got = run(lambda *args: pipeline.evaluate(traced.jaxpr, args, consts))
            return all(map(np.array_equal, got, run(_step)))
    except Exception:  # A change in JAX can raise anything.
        return False
