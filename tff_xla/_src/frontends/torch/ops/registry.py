"""The table of rules, and the three ways to enter one."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import torch

# PyTorch has no public name for the decompositions that an export does not use.
from torch._decomp import get_decompositions

from tff_xla._src.base.rule_table import RuleTable
from tff_xla._src.frontends.torch import graphs, layouts
from tff_xla._src.frontends.torch.layouts import Permuted
from tff_xla._src.passes.padding import symbols

F = TypeVar("F", bound=Callable[..., Any])
_ALSO = "grid_sampler_2d narrow_copy permute_copy unbind_copy view_copy"


@dataclasses.dataclass(frozen=True)
class Rule:
    fn: Callable[..., Any]
    wants: frozenset[str]  # Those of the keywords `key` and `result` that it takes.


RULES = RuleTable[Rule]()


def find(op: str) -> Rule | None:
    """Returns the rule for an overload, such as "add.Tensor"."""
    return RULES.get(op) or RULES.get(op.rpartition(".")[0])


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Returns PyTorch's decompositions of the ops that have no rule."""
    more = get_decompositions([getattr(torch.ops.aten, op) for op in _ALSO.split()])
    table = dict(torch.export.default_decompositions().items()) | more
    found = {op: fn for op, fn in table.items() if not find(graphs.op_name(op))}
    aten = torch.ops.aten
    for op in aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd:
        found[op.default] = functools.partial(_if_unreduced, table[op.default])
    return found


def _if_unreduced(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Kept whole, a matrix's loss with `reduction="none"` gets a scalar's shape.

    That is a fault of `run_decompositions` in PyTorch 2.13.
    """
    is_affected = args[0].ndim == 2 and args[3:4] == (0,)
    return decompose(*args, **kwargs) if is_affected else NotImplemented


def rule(*names: str) -> Callable[[F], F]:
    """Enters a rule whose arrays have their axes in PyTorch's order."""
    return _entering(names, _plainly)


def pointwise(*names: str) -> Callable[[F], F]:
    """Enters a rule that broadcasts its arrays, and treats all elements alike."""
    return _entering(names, _in_any_order)


def layout_rule(*names: str) -> Callable[[F], F]:
    """Enters a rule that takes and may return a `Permuted` for any array."""
    return _entering(names, lambda fn, /, *args, **kwargs: fn(*args, **kwargs))


def _entering(names: tuple[str, ...], call: Callable[..., Any]) -> Callable[[F], F]:
    def enter(fn: F) -> F:
        parameters = inspect.signature(fn).parameters.values()
        keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        wants = frozenset(keywords & {"key", "result"})
        RULES.register(*names)(Rule(functools.partial(call, fn), wants))
        return fn

    return enter


def _plainly(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*layouts.plain(args), **layouts.plain(kwargs))


def _in_any_order(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Works in the layout of the largest operand, and a permuted one if it can."""
    tensors = [x for x in args if isinstance(x, jax.Array | Permuted)]
    largest = max(tensors, key=_weight, default=None)
    if not isinstance(largest, Permuted):
        return _plainly(fn, *args, **kwargs)
    order = largest.order

    def stored(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct([x.shape[axis] for axis in order], x.dtype)
        is_tensor = isinstance(x, jax.Array | Permuted) and x.ndim
        return layouts.stored(x, order) if is_tensor else x

    args, kwargs = jax.tree.map(stored, (args, kwargs))
    return jax.tree.map(lambda y: Permuted(y, order), fn(*args, **kwargs))


def _weight(x: layouts.Tensor) -> tuple[int, int, bool]:
    size = math.prod(2 if symbols.is_symbolic(n) else int(n) for n in x.shape)
    return x.ndim, size, isinstance(x, Permuted)
