"""The table of rewrites, and the walk that applies it at any depth."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import jaxprs

# A rule takes the operands and the parameters, and returns `None` to decline.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(primitive: str) -> Callable[[Rule], Rule]:
    """Registers the rewrite of a primitive."""

    def register(function: Rule) -> Rule:
        if RULES.setdefault(primitive, function) is not function:
            raise ValueError(f"`{primitive}` already has a rewrite.")
        return function

    return register


def laid_out(x: Any) -> Any:
    """Makes XLA store `x` once, in row-major order, not fuse it into its uses."""
    return lax.optimization_barrier(x.reshape(-1)).reshape(x.shape)


def accumulator(dtype: Any) -> Any:
    """Returns the dtype of a long sum: bfloat16 terms need a wider total."""
    floating = jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32) if floating and dtype.itemsize < 4 else dtype


def evaluate(
    eqn: core.JaxprEqn, args: list[Any], rules: Mapping[str, Rule] = RULES
) -> Sequence[Any]:
    """Evaluates an equation, rewritten. It is a rule for `jaxprs.interpret`."""
    name, params = eqn.primitive.name, eqn.params

    def run(jaxpr: jaxprs.Jaxpr, *args: Any) -> list[Any]:
        return jaxprs.interpret(jaxpr, args, functools.partial(evaluate, rules=rules))

    if name in rules and all(np.size(arg) for arg in args):
        # Strict promotion is for the user's code. A literal may be a Python number.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            result = rules[name](*map(jnp.asarray, args), **params)
        return jaxprs.bind(eqn, args) if result is None else [result]
    nested = (e for j in core.jaxprs_in_params(params) for e in jaxprs.walk(j))
    if not any(inner.primitive.name in rules for inner in nested):
        return jaxprs.bind(eqn, args)
    if (callee := jaxprs.callee(eqn)) is not None:
        return run(callee, *args)
    if name == "cond":
        branches = [functools.partial(run, branch) for branch in params["branches"]]
        # A choice of platform must stay one.
        by_platform = params.get("branches_platforms") is not None
        return (
            jaxprs.bind(eqn, args)
            if by_platform
            else lax.switch(args[0], branches, *args[1:])
        )
    if name == "while":
        test, body, carry = jaxprs.while_operands(eqn, args)
        if params["cond_jaxpr"].out_avals[0].shape == ():  # It is not, after `vmap`.
            return lax.while_loop(
                lambda carry: run(params["cond_jaxpr"], *test, *carry)[0],
                lambda carry: run(params["body_jaxpr"], *body, *carry),
                carry,
            )
    if name == "scan":
        return jaxprs.rescan(eqn, args, lambda j, _, *xs: (None, run(j, *xs)))[1]
    return jaxprs.bind(eqn, args)
