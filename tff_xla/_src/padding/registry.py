"""The table of padding rules, and what a rule is given."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend import core

from tff_xla._src import jaxprs
from tff_xla._src.padding import symbols
from tff_xla._src.padding.sizes import Sizes
from tff_xla._src.rule_table import RuleTable


@dataclasses.dataclass(frozen=True)
class Op:
    """An equation with symbolic sizes, and its operands, padded with anything."""

    eqn: core.JaxprEqn
    args: Sequence[Any]
    sizes: Sizes

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def shapes(self) -> list[symbols.Shape]:
        """The true, symbolic shapes of the operands."""
        return [aval.shape for aval in self.avals]

    @property
    def avals(self) -> list[Any]:
        return [var.aval for var in self.eqn.invars]

    @property
    def out_avals(self) -> list[Any]:
        return [var.aval for var in self.eqn.outvars]

    @property
    def out_shape(self) -> symbols.Shape:
        """The true, symbolic shape of the first result."""
        return self.out_avals[0].shape

    def masked(self, operand: int, fill: Any, axes: Iterable[int] | None = None) -> Any:
        """Returns an operand with `fill` in its padding along `axes`."""
        return self.sizes.mask(self.args[operand], self.shapes[operand], fill, axes)

    def bind(self, *args: Any, **params: Any) -> list[Any]:
        """Applies the primitive. Sizes in the other parameters become their bounds."""
        bounded = {
            name: symbols.substitute(value, self.sizes.bound)
            for name, value in self.params.items()
            if name not in params
        }
        return jaxprs.bind(self.eqn, args, **bounded, **params)


# A rule returns arrays with the true results in their corners; they are then cropped
# or padded to their bounds. It returns None to leave the equation to `exact`.
Rule = Callable[[Op], Sequence[Any] | None]

RULES = RuleTable[Rule]()
rule = RULES.register  # By name, since the primitives vary with JAX's version.
