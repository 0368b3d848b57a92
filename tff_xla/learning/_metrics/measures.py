"""`Measures`, which turns what a loss returns for each batch into metrics."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.data import Masked
from tff_xla.learning._federated import Metrics, PyTree
from tff_xla.learning._metrics import analysis, graphs, layouts, trials
from tff_xla.learning._metrics.dependence import PAIRS
from tff_xla.learning._metrics.programs import Program
from tff_xla.learning._metrics.totals import Parts, Totals, wide

Named = Mapping[str, Any]  # Arrays, or `Masked` floats. One is the `loss`.
# Gives the loss of a batch, with its unreduced metrics and the model's new state.
Forward = Callable[[PyTree], tuple[jax.Array, tuple[Named, PyTree]]]

_TOLERANCE = 1e-3  # For rounding, which differs between sizes of batch.


class Measures:
    """The metrics of a model, in training or in evaluation.

    Args:
        trace: `trace(rows, length)` returns the jaxpr of `(metrics, state)` for a batch
            of those sizes, and their shapes.
        has_lengths: Whether a batch has axes that vary, besides that of its examples.
        training: Whether the traces are of training.
    """

    def __init__(self, trace: trials.Trace, has_lengths: bool, training: bool) -> None:
        self._metrics = analysis.metrics(trials.Trials(trace, has_lengths), training)
        self.formulas = {name: x.formula for name, x in self._metrics.items()}
        self.counts_tokens = self._metrics["loss"].masked

    def zero(self) -> Totals:
        """Returns the totals of no examples."""
        return Totals.of(0, {name: x.zero() for name, x in self.formulas.items()})

    def run(
        self, forward: Forward, batch: PyTree
    ) -> tuple[jax.Array, tuple[Totals, PyTree]]:
        """Returns `forward(batch)`, with the batch's totals in place of its metrics."""
        rows, parts = wide(size_of(batch)), {}
        programs = {name: x.program for name, x in self.formulas.items() if x.program}
        if programs:
            results, (_, (values, _)), read = graphs.run(lambda: forward(batch))
            for name, program in programs.items():
                parts[name] = _read(name, program, values[name], read, rows)
        else:
            results = forward(batch)
        loss, (named, state) = results
        masked = named["loss"]
        examples = _count(masked.mask) if isinstance(masked, Masked) else rows
        for name, formula in self.formulas.items():
            value, count = named[name], rows
            if isinstance(value, Masked):
                count, value = _count(value.mask), masked_mean(value)
            elif formula.inexact and not self._metrics[name].has_rows:
                count = examples
            if name not in parts:
                mean = layouts.mean(name, value, formula.layout)
                parts[name] = formula.weighted(mean, count)
        return loss, (Totals.of(examples, parts), state)

    def values(self, totals: Totals) -> Metrics:
        """Returns the metrics as float64."""
        return {k: x.value(k, totals.parts(k)) for k, x in self.formulas.items()}

    def for_each_example(self, forward: Forward, batch: PyTree) -> Metrics:
        """Returns the loss and each metric that has rows, with a row for each example.

        If the loss has a mask, `examples` counts the places in each one's. A row that
        the other examples of the batch change is NaN, unless the loss asks for pairs.
        """
        named, found = forward(batch)[1][0], {}

        def alone(example: PyTree) -> Metrics:
            totals = self.run(forward, jax.tree.map(lambda x: x[None], example))[1][0]
            return self.values(totals) | {"examples": totals.examples}

        apart = functools.cache(lambda: jax.vmap(alone)(batch))

        def is_read(metric: analysis.Metric) -> bool:
            """The batch may be reduced or flattened, or be one squeezed example."""
            return not (metric.axis is None or metric.formula.degree or _is_one(batch))

        for name, metric in self._metrics.items():
            if name != "loss" and not metric.has_rows:
                continue
            if metric.formula.inexact == PAIRS and metric.axis is None:
                raise ValueError(
                    f"`{name}` pairs the examples of a batch, so `per_example` needs "
                    "it with a row for each example, and not reduced."
                )
            if not is_read(metric):
                found[name] = apart()[name]
                continue
            row = functools.partial(_of_row, name, metric)
            found[name] = x = jax.vmap(row, metric.axis)(named[name])
            if self.may_mix(name):
                same = jnp.isclose(x, apart()[name], _TOLERANCE, _TOLERANCE)
                found[name] = jnp.where(same, x, jnp.nan)
        if self.counts_tokens and is_read(loss := self._metrics["loss"]):
            found["examples"] = jax.vmap(_count, loss.axis)(named["loss"].mask)
        elif self.counts_tokens:
            found["examples"] = apart()["examples"]
        whole = {
            k
            for k, x in self._metrics.items()
            if x.has_integers and not self.may_mix(k)
        }
        # The host gets 64-bit arrays as NumPy's, without a transfer for each.
        return {
            name: x.astype(np.int64 if name in {*whole, "examples"} else np.float64)
            for name, x in found.items()
        }

    def may_mix(self, name: str) -> bool:
        """Tells whether an example's row may depend on others, without asking to."""
        formula, has_rows = self.formulas[name], self._metrics[name].has_rows
        return formula.inexact not in ("", PAIRS) or bool(has_rows and formula.program)


def _is_one(batch: PyTree) -> bool:
    rows = jax.tree.leaves(batch)[0].shape[0]
    return not jax.export.is_symbolic_dim(rows) and rows == 1


def _of_row(name: str, metric: analysis.Metric, row: Any) -> jax.Array:
    row = jax.tree.map(lambda x: jnp.expand_dims(x, metric.axis or 0), row)
    if isinstance(row, Masked):
        row = jnp.where(row.mask.any(), masked_mean(row), jnp.nan)
    return layouts.mean(name, row, metric.formula.layout)


def _read(
    name: str,
    program: Program,
    metric: graphs.Value,
    read: Callable[[graphs.Value], Any],
    rows: jax.Array,
) -> Parts:
    try:
        found = program.find(metric)
    except graphs.MismatchError:
        raise ValueError(
            f"The metric `{name}` is computed in another way for some sizes of batch, "
            "so its sums cannot be added up. Use `jnp.where` in place of an `if`."
        ) from None
    arrays = {path: wide(read(value)) for path, value in found.items()}
    return program.parts(arrays.__getitem__, rows)


def masked_mean(masked: Masked) -> jax.Array:
    """Returns the mean over the mask's axes, or 0 if the mask is empty."""
    values, mask = masked
    spread = jnp.expand_dims(mask, range(mask.ndim, values.ndim))
    total = jnp.where(spread, values, 0).sum(tuple(range(mask.ndim)))
    return total / jnp.maximum(mask.sum(dtype=jnp.int32), 1)


def _count(mask: jax.Array) -> jax.Array:
    return wide(mask.sum(dtype=jnp.int32))


def size_of(batch: PyTree) -> jax.Array:
    """Returns the number of examples in a batch, which may be short."""
    return jnp.asarray(jax.tree.leaves(batch)[0].shape[0], jnp.int32)
