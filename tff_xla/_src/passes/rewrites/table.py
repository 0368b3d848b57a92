"""The table of rewrites, and the walk that applies it at any depth."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.rule_table import RuleTable
from tff_xla._src.base.types import Arrays, Jaxpr

# A rule takes the operands and the parameters, and returns `None` to decline.
Rule = Callable[..., jax.Array | None]
RULES = RuleTable[Rule]()
rule = RULES.register


def laid_out(x: jax.Array) -> jax.Array:
    """Makes XLA store `x` once, in row-major order, not fuse it into its uses."""
    return lax.optimization_barrier(x.reshape(-1)).reshape(x.shape)


def evaluate(
    eqn: core.JaxprEqn, args: Arrays, rules: Mapping[str, Rule] = RULES
) -> Sequence[jax.Array]:
    """Evaluates an equation, rewritten. It is a rule for `jaxprs.interpret`."""
    name, params = eqn.primitive.name, eqn.params

    def run(jaxpr: Jaxpr, args: Sequence[jax.Array]) -> Arrays:
        return jaxprs.interpret(jaxpr, args, functools.partial(evaluate, rules=rules))

    if name in rules and all(np.size(arg) for arg in args):
        # Strict promotion is for the user's code. A literal may be a Python number.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            result = rules[name](*map(jnp.asarray, args), **params)
        return jaxprs.bind(eqn, args) if result is None else [result]
    if not any(inner.primitive.name in rules for inner in jaxprs.nested(eqn)):
        return jaxprs.bind(eqn, args)
    return jaxprs.descend(eqn, args, run)
