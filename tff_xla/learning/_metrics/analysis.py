"""Finds the `Formula` of each metric, from traces of the loss."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tff_xla.data import Masked
from tff_xla.learning._metrics import (
    broadcasts,
    cuts,
    dependence,
    graphs,
    layouts,
    sizes,
)
from tff_xla.learning._metrics.dependence import Form
from tff_xla.learning._metrics.formulas import Formula
from tff_xla.learning._metrics.programs import Program
from tff_xla.learning._metrics.trials import Trial, Trials

_OTHER_CODE = "the loss does other operations for other sizes of batch"


class Metric(NamedTuple):
    """What the traces show of one metric."""

    formula: Formula
    masked: bool
    has_rows: bool  # Whether any of its axes grows with the number of examples,
    axis: int | None  # and the one that has just a row for each, if there is one.
    has_integers: bool  # Whether each row is of integers that need no mean.


def metrics(trials: Trials, training: bool) -> dict[str, Metric]:
    """Analyses a function that returns `(metrics, state)`."""
    basic = [trials.first, *itertools.islice(trials.others(), 1)]
    found = _analysed(basic, trials, training)
    if any(x.formula.program or x.formula.inexact for x in found.values()):
        more = [trials.first, *itertools.islice(trials.others(), 2)]
        found = _analysed(more, trials, training)
    return found


def _analysed(sized: list[Trial], trials: Trials, training: bool) -> dict[str, Metric]:
    every = [*sized, *filter(None, [trials.longer])]
    found = {name: _by_shape(name, sized, every) for name in trials.first.shapes[0]}
    for used in (every, sized) if len(sized) > 1 else ():
        try:
            graph = graphs.flattened([trial.jaxpr for trial in used])
        except graphs.MismatchError:
            continue
        broadcasts.check(graph)
        values, state = graphs.like(sized[0].shapes, graph.outputs)
        rows, left = [trial.rows for trial in used], list(found)
        for given in _given(graph, values["loss"], state) if training else [[]]:
            facts = dependence.Dependence(graph, rows, given)
            for name in left:
                layout = found[name].formula.layout
                formula = _formula(values[name], layout, facts, training)
                if formula.program and not _holds(name, formula.program, trials):
                    formula = Formula(layout, inexact=_OTHER_CODE)
                found[name] = found[name]._replace(formula=formula)
            if not (left := [name for name in left if found[name].formula.inexact]):
                break
        return found
    return {
        name: x
        if x.has_rows
        else x._replace(formula=Formula(x.formula.layout, inexact=_OTHER_CODE))
        for name, x in found.items()
    }


def _given(graph: graphs.Graph, loss: Any, state: Any) -> Iterator[list[graphs.Value]]:
    """Training takes predictions as they come, though batch norm mixes the examples.

    The statistics behind them are those that the model keeps or, failing that, all
    that the loss has used for its rows.
    """
    yield (kept := jax.tree.leaves(state))
    used = graphs.ancestors(graph, jax.tree.leaves(loss))
    yield [*kept, *(x for x in used if x.example_axes)]


def _by_shape(name: str, sized: Sequence[Trial], every: Sequence[Trial]) -> Metric:
    def unmasked(x: Any) -> layouts.Shape:
        return x.values.shape[x.mask.ndim :] if isinstance(x, Masked) else x.shape

    own, losses = (
        [unmasked(trial.shapes[0][key]) for trial in every] for key in (name, "loss")
    )
    formula = Formula(layouts.find(own, losses, every[0].rows))
    shapes = [jax.tree.leaves(trial.shapes[0][name])[0].shape for trial in sized]
    rows = tuple(trial.rows for trial in sized)
    axes = [i for i, n in enumerate(zip(*shapes, strict=False)) if n == rows]
    masked = isinstance(every[0].shapes[0][name], Masked)
    has_rows = bool(axes) or len(set(shapes)) > 1
    first = jax.tree.leaves(every[0].shapes[0][name])[0]
    per_row = math.prod(layouts.reported_shape(formula.layout))
    integers = first.dtype.kind in "iu" and first.size == rows[0] * per_row
    return Metric(formula, masked, has_rows, axes[0] if axes else None, integers)


def _formula(
    value: Any, layout: layouts.Layout, facts: dependence.Dependence, training: bool
) -> Formula:
    if isinstance(value, Masked):
        bad = [facts[x] for x in value if not facts[x].at_most(Form.ROWS)]
        cause = bad and (bad[0].cause or dependence.STATISTIC)
        return Formula(layout, inexact=cause or "")
    fact, dtype = facts[value], graphs.source(value).dtype
    whole = jnp.issubdtype(dtype, jnp.integer) and not value.example_axes
    if fact.form <= Form.MEAN:
        return Formula(layout, fact.degree, whole=whole and fact.degree > 0)
    cut = cuts.mean_of_rows if value.example_axes and not training else cuts.program
    try:
        return Formula(layout, program=cut(value, facts), whole=whole)
    except cuts.InexactError as error:
        cause = dependence.clearest([str(error), fact.cause, dependence.SIZE])
        return Formula(layout, inexact=cause)


def _holds(name: str, program: Program, trials: Trials) -> bool:
    """Tells whether a program also fits a batch of one, and one of other lengths."""

    def fits(trial: Trial, constants: dict[graphs.Path, Any]) -> bool:
        outputs = graphs.flattened([trial.jaxpr]).outputs
        metric = graphs.like(trial.shapes, outputs)[0][name]
        try:
            program.find(metric)
            found = [graphs.source(graphs.follow(metric, path)) for path in constants]
        except graphs.MismatchError:
            return False
        pairs = zip(found, constants.values(), strict=True)
        return all(x.known and sizes.same([x.known[0], old]) for x, old in pairs)

    one, longer = trials.at(1, trials.first.length), trials.longer
    return (not one or fits(one, {})) and (
        not longer or fits(longer, program.constants)
    )
