"""Values that follow from the size of the batch alone, such as the divisor of a mean.

In a trace they are constants. Comparing the traces shows how they vary with the size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning._metrics import graphs
from tff_xla.learning._metrics.graphs import Value

_LARGEST = 2**16  # Larger constants are weights, which are not worth comparing.
_PROBES = 2, 1, 3, 1024  # The sizes at which a value's growth is checked.


class Law(NamedTuple):
    """A constant as `factor * n**power + offset`, for `n` examples."""

    factor: Any
    power: int
    offset: Any

    def at(self, n: Any) -> Any:
        return self.factor * n**self.power + self.offset if self.power else self.offset


def is_real(value: Value) -> bool:
    """Tells whether a float64 can hold a value's numbers."""
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return hasattr(value.avals[0], "dtype") and any(
        jnp.issubdtype(value.dtype, kind) for kind in kinds
    )


def readable(value: Value) -> bool:
    """Tells whether a value is a constant whose numbers can be compared."""
    return (
        value.known is not None
        and is_real(value)
        and not any(isinstance(x, jax.core.Tracer) for x in value.known)
        and (bool(value.example_axes) or value.avals[0].size <= _LARGEST)
    )


def same(arrays: Sequence[Any]) -> bool:
    """Tells whether all the arrays are equal."""
    return len({np.asarray(x).tobytes() for x in arrays}) == 1


def degree(arrays: Sequence[Any], sizes: Sequence[int]) -> int | None:
    """Returns `d` if the arrays are proportional to `size**d`."""
    if same(arrays):
        return 0
    wide = [np.asarray(x).astype(np.float64) for x in arrays]
    for d in 1, -1, 2, -2:
        scaled = [x / float(n) ** d for x, n in zip(wide, sizes, strict=True)]
        if all(np.allclose(x, scaled[0], _tolerance(arrays[0]), 0) for x in scaled):
            return d
    return None


def _tolerance(array: Any) -> float:
    dtype = np.asarray(array).dtype
    rounded = jnp.issubdtype(dtype, jnp.floating)
    return 2 * float(jnp.finfo(dtype).eps) if rounded else 1e-12


class Sizes:
    """Knows the values of a graph that neither weights nor data have a part in.

    `rows` has the number of examples of each trace. A last trace that has the first's
    number differs from it in the other varying axes, such as the length of a text.
    """

    def __init__(self, rows: Sequence[int]) -> None:
        self.rows = list(dict.fromkeys(rows))
        self.laws: dict[Value, Law] = {}
        self.fixed: set[Value] = set()  # All that the size and the lengths decide,
        self.growing: set[Value] = set()  # those that the size has a part in,
        self.by_length: set[Value] = set()  # and those that the lengths have.
        self._probed: dict[Value, list[Any]] = {}

    def add_constant(self, value: Value) -> bool:
        """Finds the law of a `readable` constant, and tells whether there is one."""
        known, rows = value.known or (), self.rows
        first, second, *_ = wide = [np.asarray(x).astype(np.float64) for x in known]
        if (d := degree(known[: len(rows)], rows)) is not None:
            law = Law(first / float(rows[0]) ** d, d, 0.0 if d else first)
        elif len(rows) > 2:  # A line goes through any two points.
            slope = (second - first) / (rows[1] - rows[0])
            law = Law(slope, 1, first - slope * rows[0])
            if not np.allclose(law.at(rows[2]), wide[2], 4 * _tolerance(known[0]), 0):
                return False
        else:
            return False
        self.laws[value] = law
        self.fixed.add(value)
        if law.power:
            self.growing.add(value)
        if len(known) > len(rows) and not same([first, wide[-1]]):
            self.by_length.add(value)
        return True

    def add(self, node: graphs.Node) -> bool:
        """Tells whether a node's results grow with the size, and have no other part."""
        if (
            node.inner
            or node.eqns[0].effects
            or not self.fixed.issuperset(node.inputs)
            or any(x.varying_axes or not is_real(x) for x in node.outputs)
        ):
            return False
        self.fixed.update(node.outputs)
        for group in self.growing, self.by_length:
            if not group.isdisjoint(node.inputs):
                group.update(node.outputs)
        return not self.growing.isdisjoint(node.outputs)

    def degree(self, value: Value) -> int | None:
        """Returns `d` if a fixed value is proportional to the size to the power `d`."""
        return degree(self._probe(value), _PROBES)

    def _probe(self, value: Value) -> list[Any]:
        if value not in self._probed:
            if (node := value.node) is None:
                exact = value.dtype.kind in "iu"
                each = (np.asarray(self.laws[value].at(float(n))) for n in _PROBES)
                found = [(x.round() if exact else x).astype(value.dtype) for x in each]
            else:
                index, primitive = node.outputs.index(value), node.eqns[0].primitive
                operands = list(map(self._probe, node.inputs))
                with jax.ensure_compile_time_eval():
                    found = [
                        graphs.bind(primitive, node.params, *(x[i] for x in operands))[
                            index
                        ]
                        for i in range(len(_PROBES))
                    ]
            self._probed[value] = found
        return self._probed[value]
