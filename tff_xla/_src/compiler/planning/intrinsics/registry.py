"""The table of intrinsics."""

from collections.abc import Callable

import federated_language as fl

from tff_xla._src.base.rule_table import RuleTable
from tff_xla._src.compiler.planning import type_checks
from tff_xla._src.compiler.planning.builder import Builder, Value

# A rule takes the builder, the intrinsic's type and its argument.
Rule = Callable[[Builder, fl.Type, Value], Value]
RULES = RuleTable[Rule]()
intrinsic = RULES.register


def value(uri: str, type_spec: fl.Type, builder: Builder) -> Value:
    """Returns what the intrinsic evaluates to: a function, or else a constant."""
    if uri not in RULES:
        raise NotImplementedError(
            f"tff_xla does not know the intrinsic `{uri}`. Write it with these: "
            f"{', '.join(sorted(RULES))}."
        )
    if not isinstance(type_spec, fl.FunctionType):
        return RULES[uri](builder, type_spec, None)

    def function(argument: Value) -> Value:
        type_checks.require(argument, type_spec.parameter, f"the argument of `{uri}`")
        return RULES[uri](builder, type_spec, argument)

    return function
