"""The table from op names to rules. `ops/__init__.py` says how to write one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from tff_xla._src.rule_table import RuleTable

Function = TypeVar("Function", bound=Callable[..., Any])
Inputs = Literal["jax", "numpy", "raw"]


@dataclasses.dataclass(frozen=True)
class Rule:
    """How to evaluate one op."""

    function: Callable[..., Any]
    outputs: tuple[str, ...]
    defaults: Mapping[str, Any]
    inputs: Inputs
    family: str


RULES = RuleTable[Rule]()
# Code to try before the rule, when no input is a JAX array. It gets NumPy arrays,
# `Sizes` or tensor lists; `NotImplemented` declines.
SHORTCUTS = RuleTable[Callable[..., Any]]()
shortcut = SHORTCUTS.register


def rule(
    *ops: str,
    outputs: Sequence[str] = (),
    defaults: Mapping[str, Any] | None = None,
    inputs: Inputs = "jax",
) -> Callable[[Function], Function]:
    """Registers `function(node, *inputs)` for `ops`, in the family of its module.

    Args:
      *ops: The names of the ops.
      outputs: The names of the outputs, if there is more than one.
      defaults: The attributes that a graph may leave out.
      inputs: "jax" for JAX arrays; "numpy" for an op that XLA cannot run, which gets
        NumPy arrays; "raw" for the evaluator's own values (see `tensors.py`).
    """

    def register(function: Function) -> Function:
        family = function.__module__.rpartition(".")[2]
        entry = Rule(function, tuple(outputs), defaults or {}, inputs, family)
        RULES.register(*ops)(entry)
        return function

    return register
