"""The table from op names to rules. `ops/__init__.py` says how to write one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar

from tff_xla._src.base.rule_table import RuleTable

F = TypeVar("F", bound=Callable[..., object])
Inputs = Literal["jax", "numpy", "raw"]


@dataclasses.dataclass(frozen=True)
class Rule:
    """How to evaluate one op."""

    function: Callable[..., object]
    outputs: tuple[str, ...]
    defaults: Mapping[str, object]
    inputs: Inputs
    family: str


RULES = RuleTable[Rule]()
# A shortcut is tried before the op's rule, if no input is a JAX array. It gets NumPy
# arrays, `Sizes` or tensor lists, and returns `NotImplemented` to leave it to the rule.
SHORTCUTS = RuleTable[Callable[..., object]]()
shortcut = SHORTCUTS.register


def rule(
    *ops: str,
    outputs: Sequence[str] = (),
    defaults: Mapping[str, object] | None = None,
    inputs: Inputs = "jax",
) -> Callable[[F], F]:
    """Registers `function(node, *inputs)` for `ops`, in the family of its module.

    Args:
      *ops: The names of the ops.
      outputs: The names of the outputs, if there is more than one.
      defaults: The attributes that a graph may leave out.
      inputs: The form in which the rule gets its inputs; see the two variants below.
    """

    def register(function: F) -> F:
        family = function.__module__.rpartition(".")[2]
        entry = Rule(function, tuple(outputs), defaults or {}, inputs, family)
        RULES.register(*ops)(entry)
        return function

    return register


# For an op that XLA cannot run. It gets NumPy arrays.
numpy_rule = functools.partial(rule, inputs="numpy")
# For an op that needs the evaluator's own values: `Tensor`s, handles, lists, datasets.
raw_rule = functools.partial(rule, inputs="raw")
