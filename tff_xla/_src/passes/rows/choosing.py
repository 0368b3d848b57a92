"""Which arrays of a client's code to try as tables. They are known by their shape."""

import math
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Aval
from tff_xla._src.passes.graph import Shape
from tff_xla._src.passes.rows import interpreter, lookups
from tff_xla._src.passes.rows.touched import NOWHERE

_FEWEST_ELEMENTS = 2**17  # A smaller table is updated whole in less time.
_ROWS_PER_NAMED = 16  # So is one with fewer rows for each that a step names.
_BLOCK_ELEMENTS, _BLOCK_ROWS = 2**13, 2**8


def tables(jaxpr: core.Jaxpr) -> dict[Shape, int]:
    """Returns the shapes to try, and for each how many rows to compute at once.

    They are those of the constants that a scatter into zeros could be a gradient of.
    """
    shapes = {x.shape for x in jaxprs.avals(jaxpr.constvars) if may_be_table(x)}
    named: dict[Shape, int] = {}
    filled: set[Any] = set()
    for eqn in jaxprs.walk(jaxpr) if shapes else ():
        if eqn.primitive.name == "broadcast_in_dim":
            filled.update(eqn.outvars)
        elif eqn.primitive.name in lookups.WRITES and lookups.count(eqn):
            table, shape = eqn.invars[0], jaxprs.avals(eqn.invars)[0].shape
            if shape in shapes and isinstance(table, core.Var) and table in filled:
                named[shape] = named.get(shape, 0) + lookups.count(eqn)
    blocks = {s: _block(n, s) for s, n in named.items() if _pays(n, s)}
    # The interpreter would decline these too, but only after a costly trace.
    for shape in _whole_in_loops(jaxpr) if blocks else ():
        blocks.pop(shape, None)
    return blocks


def may_be_table(aval: Aval) -> bool:
    """Tells whether it holds floats, in rows whose numbers stay clear of `NOWHERE`."""
    floats = jnp.issubdtype(aval.dtype, jnp.floating)
    return floats and aval.size > 1 and 1 < aval.shape[0] < NOWHERE // 2


def _pays(named: int, shape: Shape) -> bool:
    return math.prod(shape) >= _FEWEST_ELEMENTS and shape[0] >= _ROWS_PER_NAMED * named


def _block(named: int, shape: Shape) -> int:
    """Returns how many rows to compute at once.

    Each block repeats the scatters with all `named` rows. With at least as many rows of
    its own, it spends no more on those than on the rest.
    """
    return max(named, min(_BLOCK_ELEMENTS // math.prod(shape[1:]), _BLOCK_ROWS))


def _whole_in_loops(jaxpr: core.Jaxpr) -> set[Shape]:
    """Returns the shapes of the arrays that some step of a loop needs whole."""
    loops = (e for e in jaxprs.walk(jaxpr) if e.primitive.name in ("scan", "while"))
    inner = (e for loop in loops for e in jaxprs.nested(loop))
    atoms = (x for e in inner if not interpreter.has_rule(e) for x in e.invars)
    return {getattr(x.aval, "shape", ()) for x in atoms}
