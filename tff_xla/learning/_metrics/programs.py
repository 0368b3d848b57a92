"""A metric, cut in two: what to read in each batch, and what to do with the totals."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_xla.learning._metrics import graphs
from tff_xla.learning._metrics.totals import Parts, wide

Read = Callable[[graphs.Path], jax.Array]  # Gives a value of the batch, as a float64.

# Primitives that do the same to whole numbers, whether those are floats or integers.
_AS_FLOATS = (
    graphs.OPTIONAL
    | {"abs", "add", "concatenate", "cumsum", "dot_general", "integer_pow", "max"}
    | {"min", "mul", "neg", "reduce_prod", "reduce_sum", "square", "sub"}
)


class Tap(NamedTuple):
    """An array that each batch adds to the totals."""

    shape: tuple[int, ...]
    read: Callable[[Read, jax.Array], jax.Array]  # It also gets the batch's size.


@dataclasses.dataclass
class Program:
    """Steps that each compute an array from the `Parts` and from earlier steps."""

    sums: list[Tap] = dataclasses.field(default_factory=list)
    maxima: list[Tap] = dataclasses.field(default_factory=list)
    # The paths that the taps read, each with a test of the value that it leads to.
    paths: dict[graphs.Path, Callable[[graphs.Value], graphs.Value]] = (
        dataclasses.field(default_factory=dict)
    )
    # The constants that the steps hold, as the first trace has them.
    constants: dict[graphs.Path, Any] = dataclasses.field(default_factory=dict)
    steps: list[tuple[Callable[..., Any], tuple[int, ...]]] = dataclasses.field(
        default_factory=list
    )

    def step(self, fn: Callable[..., Any], *operands: int) -> int:
        """Adds a step, and returns its number. The number 0 stands for the `Parts`."""
        self.steps.append((fn, operands))
        return len(self.steps)

    def sum(self, tap: Tap) -> int:
        """Adds a step that gives the sum of a tap over all batches."""
        index = len(self.sums)
        self.sums.append(tap)
        return self.step(lambda parts: parts.sums[index], 0)

    def maximum(self, tap: Tap) -> int:
        """Adds a step that gives the maximum of a tap over all batches."""
        index = len(self.maxima)
        self.maxima.append(tap)
        return self.step(lambda parts: parts.maxima[index], 0)

    def replay(
        self, value: graphs.Value, node: graphs.Node, operands: list[int]
    ) -> int:
        """Adds a step that computes a node's result again."""
        dtypes = [x.dtype for x in node.inputs]
        index, primitive = node.outputs.index(value), node.eqns[0].primitive
        fn = functools.partial(_replayed, primitive, node.params, dtypes, index)
        return self.step(fn, *operands)

    def find(self, metric: graphs.Value) -> dict[graphs.Path, graphs.Value]:
        """Returns what the taps read in another trace, or raises a `MismatchError`."""
        return {x: test(graphs.follow(metric, x)) for x, test in self.paths.items()}

    def parts(self, read: Read, rows: jax.Array) -> Parts:
        """Returns what a batch adds."""
        sums, maxima = (
            tuple(tap.read(read, rows).reshape(tap.shape) for tap in taps)
            for taps in (self.sums, self.maxima)
        )
        return Parts(rows, sums, maxima)

    def run(self, parts: Parts) -> jax.Array:
        """Returns the result of the last step."""
        results: list[Any] = [parts]
        for fn, operands in self.steps:
            results.append(fn(*(results[i] for i in operands)))
        return results[-1]


def _replayed(
    primitive: core.Primitive,
    params: dict[str, Any],
    dtypes: list[Any],
    index: int,
    *args: jax.Array,
) -> jax.Array:
    """Applies a primitive in 64 bits, so that no count wraps and no product of them."""
    if primitive.name == "convert_element_type":
        if params["new_dtype"] == np.bool_:
            return wide(args[0] != 0)
        truncates = _is_float(dtypes[0]) and not _is_float(params["new_dtype"])
        return jnp.trunc(args[0]) if truncates else args[0]
    # A loop or a callback was traced for the dtypes that it had.
    typed = any(core.jaxprs_in_params(params)) or "callback" in params

    def cast(x: jax.Array, dtype: Any) -> jax.Array:
        if _is_float(dtype):
            return x.astype(dtype) if typed else x
        if primitive.name in _AS_FLOATS:
            return x
        exact = dtype if typed or dtype == np.bool_ else np.int64
        return jnp.round(x).astype(exact)

    widths = {k: None for k in ("preferred_element_type", "out_dtype") if k in params}
    results = graphs.bind(primitive, params | widths, *map(cast, args, dtypes))
    return wide(results[index])


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)
