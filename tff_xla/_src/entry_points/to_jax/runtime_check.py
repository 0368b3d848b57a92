"""Keeps a trace from going on with the results of a call that failed a check."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tff_xla._src.base import compat
from tff_xla._src.base.types import Array, PyTree

Check = Callable[[list[Array]], None]  # Raises the first failure among error codes.


def guarded(results: PyTree, code: Array, check: Check, mesh: Mesh) -> PyTree:
    """Returns `results` once `check` has passed the error code."""

    # An export is refused only if it keeps a result that cannot show a failure.
    @functools.cache
    def passed(shows: bool) -> jax.Array:
        return _guard_p.bind(code, check=check, mesh=mesh, shows=shows)

    if not isinstance(passed(True), jax.core.Tracer):
        return results

    # What depends on the check cannot outrun it, and neither can its derivative.
    def spoiled_unless_ok(x: jax.Array) -> jax.Array:
        ok = passed(_shows_failure(x))
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return x * jnp.where(ok, 1, jnp.nan).astype(x.dtype)
        if x.dtype == bool:
            return x & ok
        return jnp.where(ok, x, np.array(jnp.iinfo(x.dtype).max, x.dtype))

    return jax.tree.map(spoiled_unless_ok, results)


def _shows_failure(x: jax.Array) -> bool:
    """`False` and 255 are ordinary values; NaN and 2**31 - 1 are not."""
    return jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype.itemsize >= 4


def _run(codes: Array, *, check: Check, **_: object) -> np.ndarray:
    check(np.asarray(codes).reshape(-1, 2).tolist())
    return np.ones(codes.shape[:-1], bool)


def _passed(codes: jax.Array) -> jax.Array:
    return codes[..., 1] == 0


def _lower(
    context: compat.LoweringContext,
    codes: object,
    *,
    check: Check,
    mesh: Mesh,
    shows: bool,
) -> object:
    if compat.is_for_export(context):
        if not shows:
            raise NotImplementedError(
                "The computation has checks, and an exported program cannot raise. A "
                "failure would look like an answer, since a result is a Boolean or a "
                "small integer. Return it as a float, which a failure makes NaN."
            )
        warnings.warn(
            "The computation has checks, and an exported program cannot raise. If one "
            "fails, its results are NaN or the largest integer.",
            stacklevel=1,
        )
        return compat.lower_fun(_passed, multiple_results=False)(context, codes)

    # Each device raises for itself, or the others would wait for it for ever.
    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def on_each(codes: jax.Array) -> jax.Array:
        passed = _passed(codes)
        report = functools.partial(_run, check=check)
        shape = jax.ShapeDtypeStruct(passed.shape, bool)
        fail = functools.partial(jax.pure_callback, report, shape, codes)
        return jax.lax.cond(passed.all(), lambda: passed, fail)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.disable_jit(False):
        shape = context.avals_in[0].shape  # type: ignore[attr-defined]
        context = context.replace(avals_in=[jax.core.ShapedArray(shape, np.int32)])
        return compat.lower_fun(on_each, multiple_results=False)(context, codes)


def _batch(args: list[Array], dims: list[int], **params: object) -> tuple[Array, int]:
    return _guard_p.bind(jnp.moveaxis(args[0], dims[0], 0), **params), 0


_guard_p = compat.define_primitive(
    "tff_xla_guard",
    lambda x, **_: jax.core.ShapedArray(x.shape[:-1], np.bool_),
    impl=_run,
    lowering=_lower,
    batch=_batch,
)
