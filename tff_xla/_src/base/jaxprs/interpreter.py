"""The loop that evaluates a jaxpr, and what interpreters ask about one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from tff_xla._src.base import compat
from tff_xla._src.base.types import Aval, Jaxpr, PyTree

Atom = core.Var | core.Literal
Env = dict[core.Var, Any]  # Each interpreter has its own kind of value.
Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# Primitives that only call a jaxpr, once nothing will differentiate them again.
_CALLS = CUSTOM_DERIVATIVES | {"closed_call", "eval_jaxpr", "jit", "remat2"}


def interpret(
    jaxpr: Jaxpr,
    args: Sequence[object],
    rule: Rule = compat.bind,
    consts: Sequence[object] | None = None,
) -> list[Any]:
    """Evaluates `jaxpr`, each equation by `rule`, keeping the user's source lines."""
    env = inputs(jaxpr, args, consts)
    evaluate(jaxpr.eqns, env, rule)
    return read(jaxpr.outvars, env)


def inputs(jaxpr: Jaxpr, args: Sequence[Any], consts: Sequence[Any] | None) -> Env:
    """Binds the inputs of `jaxpr`. Without `consts`, it uses the jaxpr's own."""
    jaxpr, own = compat.opened(jaxpr)
    values = [*(own if consts is None else consts), *args]
    return dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))


def evaluate(eqns: Sequence[core.JaxprEqn], env: Env, rule: Rule) -> None:
    """Adds the results of `eqns` to `env`."""
    for eqn in eqns:
        with context_of(eqn):
            results = rule(eqn, read(eqn.invars, env))
        env.update(zip(eqn.outvars, results, strict=True))


def read(atoms: Sequence[Atom], env: Env) -> list[Any]:
    """Returns the values of variables and literals."""
    return [x.val if isinstance(x, core.Literal) else env[x] for x in atoms]


def avals(atoms: Iterable[Atom]) -> list[Aval]:
    """Returns the abstract values of variables and literals that are arrays."""
    return [x.aval for x in atoms]  # type: ignore[misc]


@contextlib.contextmanager
def context_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """Gives new equations the source line and the settings of `eqn`."""
    with compat.source_of(eqn), compat.settings_of(eqn):
        yield


def last_uses(jaxpr: Jaxpr) -> dict[core.Var, int]:
    """Returns the number of the last equation that reads each variable.

    For an output it is one past the end.
    """
    reads = enumerate([*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars])
    return {x: i for i, atoms in reads for x in atoms if isinstance(x, core.Var)}


def dependent_outputs(jaxpr: Jaxpr, first: int = 0) -> list[int]:
    """Lists the outputs that may depend on the inputs from `first` on."""
    reached = set(map(id, jaxpr.invars[first:]))
    for eqn in jaxpr.eqns:
        if not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    return [i for i, var in enumerate(jaxpr.outvars) if id(var) in reached]


def walk(jaxpr: Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every equation, those of nested jaxprs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        yield from nested(eqn)


def nested(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yields every equation inside `eqn`, at any depth."""
    for inner in core.jaxprs_in_params(eqn.params):
        yield from walk(inner)


def multiplications(eqn: core.JaxprEqn) -> int:
    """Counts those of a matrix product or a convolution; 0 for anything else."""
    arrays = avals([*eqn.invars, *eqn.outvars])
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return math.prod(arrays[0].shape[a] for a in contracted) * arrays[-1].size
    if eqn.primitive.name == "conv_general_dilated":
        _, *summed = eqn.params["dimension_numbers"].rhs_spec
        return math.prod(arrays[1].shape[a] for a in summed) * arrays[-1].size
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
    out_shape: PyTree

    def __call__(
        self, consts: Sequence[object], *args: PyTree, rule: Rule = compat.bind
    ) -> PyTree:
        results = interpret(self.jaxpr, jax.tree.leaves(args), rule, consts)
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), results)

    def pruned(self) -> "Traced":
        """Drops the equations that nothing needs, which JAX would leave in a loop."""
        return Traced(compat.pruned(self.jaxpr), self.out_shape)


def trace(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Traced, list[Any]]:
    """Traces `fn` on values or shapes like `args`; returns it and its constants."""
    # JAX caches traces by function, and `fn` may read state that has changed.
    closed, out_shape = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
    return Traced(closed.jaxpr, out_shape), list(closed.consts)


def pullback(eqn: core.JaxprEqn) -> tuple[Traced, list[Any]]:
    """Traces a custom derivative, as a function of the operands and the cotangents.

    It returns a dict from the place of an operand to its cotangent.
    """
    inputs = avals(eqn.invars)
    moving = [
        i
        for i, aval in enumerate(inputs)
        if i >= eqn.params["num_consts"] and jnp.issubdtype(aval.dtype, jnp.inexact)
    ]

    def derivative(args: list[jax.Array], cotangents: list[jax.Array]) -> PyTree:
        def of_moving(values: dict[int, jax.Array]) -> list[jax.Array]:
            return compat.bind(eqn, [values.get(i, x) for i, x in enumerate(args)])

        return jax.vjp(of_moving, {i: args[i] for i in moving})[1](cotangents)[0]

    with compat.settings_of(eqn):
        return trace(
            derivative, inputs, [x.to_tangent_aval() for x in avals(eqn.outvars)]
        )
