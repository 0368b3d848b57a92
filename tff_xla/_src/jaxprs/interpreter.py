"""The loop that evaluates a jaxpr, and what interpreters ask about one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from tff_xla._src import compat
from tff_xla._src.types import Jaxpr

Atom = core.Var | core.Literal
Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]

# Primitives that only call a jaxpr, once nothing will differentiate them again.
_CALLS = frozenset(
    {"closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2"}
)


def interpret(
    jaxpr: Jaxpr, args: Sequence[Any], rule: Rule = compat.bind, consts: Any = None
) -> list[Any]:
    """Evaluates `jaxpr`, each equation by `rule`, keeping the user's source lines."""
    jaxpr, own = compat.opened(jaxpr)
    consts = own if consts is None else consts
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    evaluate(jaxpr.eqns, env, rule)
    return read(jaxpr.outvars, env)


def evaluate(
    eqns: Sequence[core.JaxprEqn], env: dict[core.Var, Any], rule: Rule
) -> None:
    """Adds the results of `eqns` to `env`."""
    for eqn in eqns:
        with context_of(eqn):
            results = rule(eqn, read(eqn.invars, env))
        env.update(zip(eqn.outvars, results, strict=True))


def read(atoms: Sequence[Atom], env: dict[core.Var, Any]) -> list[Any]:
    """Returns the values of variables and literals."""
    return [x.val if isinstance(x, core.Literal) else env[x] for x in atoms]


@contextlib.contextmanager
def context_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """Gives new equations the source line and the settings of `eqn`."""
    with (
        source_info_util.user_context(eqn.source_info.traceback),
        compat.settings_of(eqn),
    ):
        yield


def last_uses(jaxpr: Jaxpr) -> dict[core.Var, int]:
    """Returns the number of the last equation that reads each variable.

    For an output it is one past the end.
    """
    reads = enumerate([*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars])
    return {x: i for i, atoms in reads for x in atoms if isinstance(x, core.Var)}


def walk(jaxpr: Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every equation, those of nested jaxprs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from walk(inner)


def multiplications(eqn: core.JaxprEqn) -> int:
    """Counts those of a matrix product or a convolution; 0 for anything else."""
    avals: Any = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return math.prod(avals[0].shape[axis] for axis in contracted) * avals[-1].size
    if eqn.primitive.name == "conv_general_dilated":
        _, *summed = eqn.params["dimension_numbers"].rhs_spec
        return math.prod(avals[1].shape[axis] for axis in summed) * avals[-1].size
    return 0


def callee(eqn: core.JaxprEqn) -> Jaxpr | None:
    """Returns the jaxpr that the equation merely calls, if it is such a call."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function traced once. What it closed over is now its first argument."""

    jaxpr: core.Jaxpr
    out_shape: Any

    def __call__(
        self, consts: Sequence[Any], *args: Any, rule: Rule = compat.bind
    ) -> Any:
        results = interpret(self.jaxpr, jax.tree.leaves(args), rule, consts)
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), results)

    def pruned(self) -> "Traced":
        """Drops the equations that nothing needs, which JAX would leave in a loop."""
        return Traced(compat.pruned(self.jaxpr), self.out_shape)


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Traced, list[Any]]:
    """Traces `fn` on values or shapes like `args`; returns it and its constants."""
    # JAX caches traces by function, and `fn` may read state that has changed.
    closed, out_shape = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
    return Traced(closed.jaxpr, out_shape), list(closed.consts)
