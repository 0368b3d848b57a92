"""The table behind intrinsics, padding rules and TensorFlow's ops."""

from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")


class RuleTable(dict[str, R]):
    """Rules by name. A second rule for a name is an error, and replaces nothing."""

    def register(self, *names: str) -> Callable[[R], R]:
        """Returns a decorator that enters its rule under each of `names`."""

        def add(rule: R) -> R:
            for name in names:
                if name in self:
                    raise ValueError(f"`{name}` already has a rule.")
                self[name] = rule
            return rule

        return add
