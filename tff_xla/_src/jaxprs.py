"""What the jaxpr interpreters share: the loop, and the layout of nested jaxprs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

# Both open and closed jaxprs: newer releases of JAX have one class for the two.
Jaxpr = Any
Atom = core.Var | core.Literal
Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]

# Primitives that only call a jaxpr, once nothing will differentiate them again.
_CALLS = frozenset(
    {"closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2"}
)


def bind(eqn: core.JaxprEqn, args: Sequence[Any], **params: Any) -> list[Any]:
    """Applies the equation's primitive to `args`, with `params` overriding its own."""
    primitive = eqn.primitive
    out = primitive.bind(*args, **primitive.get_bind_params({**eqn.params, **params}))
    return list(out) if primitive.multiple_results else [out]


def interpret(
    jaxpr: Jaxpr, args: Sequence[Any], rule: Rule = bind, consts: Any = None
) -> list[Any]:
    """Evaluates `jaxpr`, each equation by `rule`, keeping the user's source lines."""
    consts = getattr(jaxpr, "consts", ()) if consts is None else consts
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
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
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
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


def scan_operands(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[list[Any]]:
    """Splits the operands of a `scan` into constants, carry and scanned arrays."""
    if "ft_in" in eqn.params:
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return _split(args, consts, carry)


def while_operands(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[list[Any]]:
    """Splits the operands of a `while` into its two sets of constants and its carry."""
    return _split(args, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def rescan(
    eqn: core.JaxprEqn, args: Sequence[Any], run: Callable[..., Any], state: Any = None
) -> tuple[Any, list[Any]]:
    """Repeats a `scan`, whose steps are `state, results = run(jaxpr, state, *args)`."""
    consts, initial, scanned = scan_operands(eqn, args)

    def step(both: Any, xs: Any) -> Any:
        state, results = run(eqn.params["jaxpr"], both[0], *consts, *both[1], *xs)
        return (state, results[: len(initial)]), results[len(initial) :]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (state, carry), ys = lax.scan(step, (state, initial), scanned, **options)
    return state, [*carry, *ys]


def advanced(again: Any, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """Returns the carry of a `while` under `vmap`: finished members keep `old`."""
    return [
        lax.select(lax.broadcast_in_dim(again, x.shape, range(again.ndim)), x, kept)
        for x, kept in zip(new, old, strict=True)
    ]


def _split(args: Sequence[Any], first: int, second: int) -> list[list[Any]]:
    end = first + second
    return [list(args[:first]), list(args[first:end]), list(args[end:])]


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function traced once. What it closed over is now its first argument."""

    jaxpr: Jaxpr
    out_shape: Any

    def __call__(self, consts: Sequence[Any], *args: Any, rule: Rule = bind) -> Any:
        results = interpret(self.jaxpr, jax.tree.leaves(args), rule, consts)
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), results)

    def pruned(self) -> "Traced":
        """Drops the equations that nothing needs, which JAX would leave in a loop."""
        used = [True] * len(self.jaxpr.outvars)
        jaxpr, _ = partial_eval.dce_jaxpr(self.jaxpr, used, instantiate=True)
        return Traced(jaxpr, self.out_shape)


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Traced, list[Any]]:
    """Traces `fn` on values or shapes like `args`; returns it and its constants."""
    # JAX caches traces by function, and `fn` may read state that has changed.
    closed, out_shape = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
    return Traced(closed.jaxpr, out_shape), list(closed.consts)
