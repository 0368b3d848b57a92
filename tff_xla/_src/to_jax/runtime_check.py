"""Keeps a trace from going on with the results of a call that failed a check."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from tff_xla._src import compat

Check = Callable[[list[Any]], None]  # Raises the first failure among some error codes.


def guarded(results: Any, code: Any, check: Check, mesh: jax.sharding.Mesh) -> Any:
    """Returns `results` once `check` has passed the error code."""
    ok = _guard_p.bind(code, check=check, mesh=mesh)
    if not isinstance(ok, jax.core.Tracer):
        return results

    # What depends on the check cannot outrun it, and neither can its derivative.
    def spoiled_unless_ok(x: Any) -> Any:
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return x * jnp.where(ok, 1, jnp.nan).astype(x.dtype)
        if x.dtype == bool:
            return x & ok
        return jnp.where(ok, x, np.array(jnp.iinfo(x.dtype).max, x.dtype))

    return jax.tree.map(spoiled_unless_ok, results)


def _run(codes: Any, *, check: Check, mesh: Any) -> Any:
    check(np.asarray(codes).reshape(-1, 2).tolist())
    return np.ones(codes.shape[:-1], bool)


def _passed(codes: Any) -> Any:
    return codes[..., 1] == 0


def _lower(context: Any, codes: Any, *, check: Check, mesh: Any) -> Any:
    if compat.is_for_export(context):
        warnings.warn(
            "The computation has checks, and an exported program cannot raise. If one "
            "fails, its results are NaN, the largest integer or False.",
            stacklevel=1,
        )
        return compat.lower_fun(_passed, multiple_results=False)(context, codes)

    # Each device raises for itself, or the others would wait for it for ever.
    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False
    )
    def on_each(codes: Any) -> Any:
        passed = _passed(codes)
        report = functools.partial(_run, check=check, mesh=mesh)
        shape = jax.ShapeDtypeStruct(passed.shape, bool)
        return lax.cond(
            passed.all(),
            lambda: passed,
            lambda: jax.pure_callback(report, shape, codes),
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.disable_jit(False):
        shape = context.avals_in[0].shape
        context = context.replace(avals_in=[jax.core.ShapedArray(shape, np.int32)])
        return compat.lower_fun(on_each, multiple_results=False)(context, codes)


def _batch(args: Any, dims: Any, **params: Any) -> tuple[Any, int]:
    return _guard_p.bind(jnp.moveaxis(args[0], dims[0], 0), **params), 0


_guard_p = compat.define_primitive(
    "tff_xla_guard",
    lambda x, **_: jax.core.ShapedArray(x.shape[:-1], np.bool_),
    impl=_run,
    lowering=_lower,
    batch=_batch,
)
