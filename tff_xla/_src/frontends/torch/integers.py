"""Makes int64 arithmetic exact while JAX has 64 bits switched off.

The data's integers have 32 bits then. They stay so while ops only move, choose or
compare them. An op whose results may be larger runs with 64 bits, as do those after it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.graphs import Step
from tff_xla._src.frontends.torch.layouts import Permuted
from tff_xla._src.passes import effects

_INT32 = np.iinfo(np.int32)
# From integers that fit into 32 bits, these make only such integers.
_BOUNDED = frozenset(
    """
    _to_copy _unsafe_view adaptive_max_pool2d adaptive_max_pool3d alias amax amin argmax
    argmin bitwise_and bitwise_or bitwise_xor bucketize cat clamp clone constant_pad_nd
    copy detach diagonal embedding empty expand fill flip full full_like gather index
    index_select lift_fresh_copy masked_fill max max_pool2d_with_indices
    max_pool3d_with_indices maximum min minimum one_hot permute randperm remainder
    repeat roll scalar_tensor searchsorted select select_scatter slice slice_scatter
    sort split_with_sizes squeeze topk tril triu unfold unsqueeze view where
    """.split()  # noqa: SIM905
)
_CONVERSIONS = "_to_copy", "copy", "fill", "masked_fill"


def needs_64_bits(step: Step, operands: Any) -> bool:
    """Tells whether a step must run with `jax.enable_x64`."""
    name, leaves = step.op.partition(".")[0], jax.tree.leaves(operands)
    dtypes = {x.dtype for x in leaves if isinstance(x, jax.Array | Permuted)}
    if np.dtype(np.int64) in dtypes:
        return True
    # A slice without an end has the largest int64 for one.
    if not name.startswith("slice") and not fit([x for x in leaves if type(x) is int]):
        return True
    if not any(x.dtype == np.int64 for x in jax.tree.leaves(step.result)):
        return False
    if name in _CONVERSIONS:
        return not all(np.can_cast(dtype, np.int32) for dtype in dtypes)
    counts = name in ("sum", "cumsum") and dtypes == {np.dtype(bool)}
    return not (name in _BOUNDED or counts or name == "arange")


def fit(values: Any) -> bool:
    return all(_INT32.min <= x <= _INT32.max for x in values)


def widened(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        is_narrow = isinstance(x, jax.Array | Permuted) and x.dtype == np.int32
        return layouts.cast(x, np.int64) if is_narrow else x

    return jax.tree.map(widen, tree)


def narrowed(x: Any) -> Any:
    """Gives a result the width of JAX's integers, and checks that it fits."""
    if jax.enable_x64.value or getattr(x, "dtype", None) != np.int64:
        return x
    array = layouts.array_of(x)
    effects.check(
        (array >= _INT32.min) & (array <= _INT32.max),
        "An int64 metric or buffer needs more than 32 bits. Turn `jax_enable_x64` on.",
    )
    return layouts.cast(x, np.int32)


def fits_array(x: np.ndarray) -> bool:
    """Tells whether JAX can hold an array's integers as they are."""
    same = jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
    return same or x.dtype.kind != "i" or fit([x.min(initial=0), x.max(initial=0)])


def constant(x: np.ndarray) -> jax.Array:
    with jax.enable_x64(jax.enable_x64.value or not fits_array(x)):
        return jnp.asarray(x)
