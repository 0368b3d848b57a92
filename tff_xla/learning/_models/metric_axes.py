"""Tells which axes of a metric to take the mean over, and which to keep.

A shape alone does not say which axes belong to the batch: a metric of the shape (2,)
may be of two examples, or of two classes. So the loss is traced for batches of several
sizes, and the axes whose sizes change are the ones to average.
"""

import contextlib
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from tff_xla.learning._federated import Metrics

# A metric's sizes, with `None` for each axis to take the mean over.
Layout = tuple[int | None, ...]

# Pairs of a number of examples and a size for the batch's other varying axes.
_FIRST, _OTHERS = (2, 8), ((4, 16), (1, 3), (3, 24))


def layouts(trace: Callable[[int, int], Metrics]) -> dict[str, Layout]:
    """Finds the axes that follow the batch's, by calling `trace` with several sizes."""
    trials = [trace(*_FIRST)]
    for sizes in _OTHERS:
        with contextlib.suppress(Exception):  # The loss may not take these sizes.
            trials.append(trace(*sizes))
        found = {name: _layout(name, trials) for name in trials[0]}
        if len(trials) > 1 and not any(map(reported_shape, found.values())):
            break
    return found


def _layout(name: str, trials: list[Metrics]) -> Layout:
    if all(trial[name].shape == trial["loss"].shape for trial in trials):
        return ()  # Such as an accuracy beside a loss for each token.
    first = max((trial[name].shape for trial in trials), key=len)
    if len(trials) == 1:
        return tuple(None if i == 0 and n == 2 else n for i, n in enumerate(first))
    shapes = [t[name].shape for t in trials if t[name].ndim == len(first)]
    return tuple(n[0] if len(set(n)) == 1 else None for n in zip(*shapes, strict=True))


def reported_shape(layout: Layout) -> tuple[int, ...]:
    """Returns the shape in which a metric is reported."""
    shape = tuple(size for size in layout if size is not None)
    return () if math.prod(shape) == 1 else shape


def means(metrics: Metrics, layouts: Mapping[str, Layout]) -> Metrics:
    """Returns the metrics of a batch in the shapes in which they are reported."""
    return {name: _mean(name, metrics[name], layouts[name]) for name in layouts}


def _mean(name: str, value: jax.Array, layout: Layout) -> jax.Array:
    if not (shape := reported_shape(layout)):
        return jnp.mean(value)
    if value.ndim == len(layout):
        value = jnp.mean(value, [i for i, size in enumerate(layout) if size is None])
    elif value.size == math.prod(shape):  # A single example was squeezed.
        value = value.reshape(shape)
    if value.shape != shape:
        raise ValueError(
            f"The metric `{name}` has the shape {shape} for some batches and "
            f"{value.shape} for others. Take the mean over the axes that vary."
        )
    return value
