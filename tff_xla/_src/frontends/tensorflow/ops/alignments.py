"""Ops that align two sequences: the CTC loss, and the edit distance."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects
from tff_xla._src.values import structures

_IMPOSSIBLE = -1e30  # For the logarithm of 0, whose derivative would be NaN.


def _dense(
    rows: jax.Array, values: jax.Array, keep: jax.Array, shape: tuple[Size, Size]
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's kept values from its start, and how many there are."""
    ones = keep.astype(np.int32)
    lengths = jnp.zeros(shape[0], np.int32).at[rows].add(ones, mode="drop")
    places = jnp.cumsum(ones) - 1 - (jnp.cumsum(lengths) - lengths)[rows]
    places = jnp.where(keep, places, np.iinfo(np.int32).max)
    dense = jnp.zeros(shape, values.dtype).at[rows, places].set(values, mode="drop")
    return dense, lengths


def _shifted(x: jax.Array, by: int, filler: float) -> jax.Array:
    """Moves the last axis to the right."""
    widths = [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)]
    return lax.pad(x, jnp.asarray(filler, x.dtype), widths)


@rule(
    "CTCLoss",
    outputs=("loss", "gradient"),
    defaults={
        "ctc_merge_repeated": True,
        "ignore_longer_outputs_than_inputs": False,
        "preprocess_collapse_repeated": False,
    },
)
def _ctc_loss(
    node: Node,
    logits: jax.Array,
    indices: jax.Array,
    values: jax.Array,
    times: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    steps, batch, classes = logits.shape
    rows, blank = indices[:, 0], classes - 1
    effects.check((times >= 0) & (times <= steps), "A sequence_length is out of range")
    effects.check((rows >= 0) & (rows < batch), "A label's batch index is out of range")
    effects.check(values >= 0, "All labels must be nonnegative integers")
    keep = values < blank  # A blank ends the labels.
    if values.shape[0] != 0:
        follows = rows == _shifted(rows, 1, -1)
        effects.check(
            ~(follows & keep & ~_shifted(keep, 1, True)),
            "Saw a non-null label following a null label",
        )
        if node["preprocess_collapse_repeated"]:
            keep &= ~follows | (values != _shifted(values, 1, -1))
    labels, lengths = _dense(rows, values, keep, (batch, steps))
    counted = (times > 0) & (lengths <= times)
    if not node["ignore_longer_outputs_than_inputs"]:
        message = "Not enough time for target transition sequence"
        effects.check(lengths <= times, message)

    def total(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        merges = node["ctc_merge_repeated"]
        losses = -_log_likelihood(logits, times, labels, lengths, merges)
        return losses.sum(), losses

    gradient, losses = jax.grad(total, has_aux=True)(logits)
    has_path = losses < -_IMPOSSIBLE / 2
    gradient = jnp.where(has_path[:, None], gradient, jax.nn.softmax(logits))
    is_read = counted & (lax.iota(np.int32, steps)[:, None] < times)
    losses = jnp.where(counted, jnp.where(has_path, losses, np.inf), 0)
    return losses, jnp.where(is_read[..., None], gradient, 0)


def _log_likelihood(
    logits: jax.Array,
    times: jax.Array,
    labels: jax.Array,
    lengths: jax.Array,
    merges: bool,
) -> jax.Array:
    """Sums over the paths (Graves et al., 2006), by the labels emitted so far."""
    labels = jnp.pad(labels, [(0, 0), (1, 0)], constant_values=-1)
    counts = lax.broadcasted_iota(np.int32, labels.shape, 1)
    never = jnp.full(labels.shape, _IMPOSSIBLE, logits.dtype)
    repeats = merges & (labels == _shifted(labels, 1, -1))

    def step(state: tuple[jax.Array, jax.Array], x: tuple[jax.Array, jax.Array]) -> Any:
        (on_label, on_blank), (time, scores) = state, x
        skipped = jnp.where(repeats, never, _shifted(on_label, 1, _IMPOSSIBLE))
        arrived = jnp.logaddexp(_shifted(on_blank, 1, _IMPOSSIBLE), skipped)
        arrived = jnp.logaddexp(arrived, on_label) if merges else arrived
        emitted = jnp.take_along_axis(scores, jnp.maximum(labels, 0), 1, mode="clip")
        moved = arrived + emitted, jnp.logaddexp(on_label, on_blank) + scores[:, -1:]
        is_live = (time < times)[:, None]
        return tuple(map(jnp.where, [is_live] * 2, moved, state)), None

    clock = lax.iota(np.int32, logits.shape[0])
    start = never, jnp.where(counts == 0, 0, never)
    ends = jnp.logaddexp(*lax.scan(step, start, (clock, jax.nn.log_softmax(logits)))[0])
    return jnp.where(counts == lengths[:, None], ends, 0).sum(1)


@rule("EditDistance", defaults={"normalize": True})
def _edit_distance(node: Node, *inputs: Array) -> jax.Array:
    (_, hypothesis, _), (_, truth, _) = parts = inputs[:3], inputs[3:]
    if structures.is_text(truth):
        codes = np.unique(np.concatenate([hypothesis, truth]), return_inverse=True)[1]
        hypothesis, truth = np.split(codes, [len(hypothesis)])
    shapes = [tensors.shape(shape) for _, _, shape in parts]
    outer = list(map(jax.core.max_dim, shapes[0][:-1], shapes[1][:-1]))

    def dense(
        indices: Array, values: Array, width: Size
    ) -> tuple[jax.Array, jax.Array]:
        rows = jnp.zeros(indices.shape[0], np.int64)
        for axis, size in enumerate(outer):
            rows = rows * tensors.scalar(size, np.int64) + indices[:, axis]
        shape = math.prod(outer), jax.core.max_dim(width, 1)
        return _dense(rows, jnp.asarray(values), jnp.ones(rows.shape, bool), shape)

    said, said_lengths = dense(inputs[0], hypothesis, shapes[0][-1])
    meant, lengths = dense(inputs[3], truth, shapes[1][-1])
    meant = jnp.pad(meant, [(0, 0), (1, 0)])
    counts = lax.broadcasted_iota(np.int32, meant.shape, 1)

    def step(distances: jax.Array, x: tuple[jax.Array, jax.Array]) -> Any:
        """From the distances to each start of the truth, those with one more symbol."""
        place, symbol = x
        replaced = _shifted(distances, 1, 2**30) + (meant != symbol[:, None])
        best = jnp.minimum(distances + 1, replaced)
        inserted = lax.cummin(best - counts, 1) + counts
        return jnp.where((place < said_lengths)[:, None], inserted, distances), None

    distances = lax.scan(step, counts, (lax.iota(np.int32, said.shape[1]), said.T))[0]
    result = (
        jnp.where(counts == lengths[:, None], distances, 0).sum(1).astype(np.float32)
    )
    if node["normalize"]:
        result = jnp.where(result > 0, result / lengths.astype(np.float32), 0)
    return result.reshape(outer)
