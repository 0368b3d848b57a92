"""Metrics as users write them, each beside NumPy's answer for all the examples.

A function gets the numbers `p` and `y`, a predicted class `s` and a true one `t`, and
`m`, a mask with a row of four places for each example.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sklearn import metrics

from tff_xla.data import Masked

CLASSES = 3


def columns(rng, n):
    y = rng.normal(rng.choice([0, 100]), 1, n)
    return {
        "p": np.float32(y + rng.normal(size=n)),
        "y": np.float32(y),
        "s": np.int32(rng.permutation(np.arange(n) % CLASSES)),
        "t": np.int32(rng.permutation(np.arange(n) % CLASSES)),
        "m": np.arange(4) < rng.integers(1, 5, (n, 1)),
    }


def named(batch):
    return types.SimpleNamespace(**batch)


def expected(case, batch):
    wide = {k: np.float64(x) if x.dtype.kind == "f" else x for k, x in batch.items()}
    return (case[1] if isinstance(case, tuple) else case)(np, named(wide))


def computed(case, batch):
    return (case[0] if isinstance(case, tuple) else case)(jnp, named(batch))


def confusion(_, b):
    return jnp.zeros((CLASSES, CLASSES), int).at[b.t, b.s].add(1)


def macro_f1(_, b):
    matrix = jax.nn.one_hot(b.t, CLASSES).T @ jax.nn.one_hot(b.s, CLASSES)
    return jnp.mean(2 * jnp.diag(matrix) / (matrix.sum(0) + matrix.sum(1)))


def matthews(_, b):
    s, t = b.s > 0, b.t > 0
    tp, fp, fn, tn = (x.sum() for x in (s & t, s & ~t, ~s & t, ~s & ~t))
    return (tp * tn - fp * fn) / jnp.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))


def guarded(_, b):
    hits, count = ((b.s == 1) & (b.t == 1)).sum(), (b.s == 1).sum()
    return lax.cond(count > 0, lambda: hits / count, lambda: 0.0)


def over_steps(_, b):
    def step(total, scale):
        return total + (scale * b.p).mean(), None

    return jnp.sqrt(abs(lax.scan(step, 0.0, jnp.arange(3.0))[0]))


def tokens(xp, b):
    return b.p[:, None] * xp.arange(4)


def picked(xp, b):
    return xp.stack([b.p, b.y, b.p * 2], 1)[xp.arange(b.p.shape[0]), b.t]


def precision(_, b):
    return metrics.precision_score(b.t == 1, b.s == 1)


# One function serves both where NumPy and JAX spell it alike.
EXACT = {
    "rows": (lambda _, b: b.p - b.y, lambda _, b: (b.p - b.y).mean()),
    "mean": lambda _, b: (b.s == b.t).mean(),
    "by_len": lambda _, b: (b.s == b.t).sum() / len(b.t),
    "by_reciprocal": lambda _, b: (1 / b.p.shape[0]) * b.p.sum(),
    "count": lambda _, b: (b.s == b.t).sum(),
    "size": lambda _, b: b.p.shape[0],
    "wrong": lambda _, b: b.p.shape[0] - (b.s == b.t).sum(),
    "ratio": lambda _, b: abs(b.p - b.y).sum() / abs(b.y).sum(),
    "smoothed": lambda _, b: ((b.s == b.t).sum() + 1) / (b.t.shape[0] + 2),
    "rms": lambda xp, b: xp.sqrt(xp.mean((b.p - b.y) ** 2)),
    "norm": lambda xp, b: xp.linalg.norm(b.p - b.y),
    "perplexity": lambda xp, b: xp.exp(xp.mean(b.p - b.y)),
    "weighted": lambda xp, b: xp.average(b.p, weights=b.t + 1.0),
    "normalised": lambda _, b: (b.p * ((b.t + 1) / (b.t + 1).sum())).sum(),
    "where": lambda xp, b: xp.mean(b.p, where=b.t == 1),
    "nanmean": lambda xp, b: xp.nanmean(xp.where(b.t > 0, b.p, xp.nan)),
    "picked": lambda xp, b: xp.sqrt(abs(picked(xp, b)).mean()),
    "max": lambda _, b: (b.p - b.y).max(),
    "range": lambda xp, b: xp.ptp(b.p) + b.t.min(),
    "any": lambda xp, b: xp.stack([(b.t == 2).any(), (b.t < 2).all()]),
    "variance": lambda xp, b: xp.var(b.p),
    "deviation": lambda xp, b: xp.std(b.p, ddof=1),
    "no_variance": lambda xp, b: xp.std(b.p * 0 + 0.5),
    "by_column": lambda xp, b: tokens(xp, b).var(0),
    "of_tokens": lambda xp, b: xp.var(tokens(xp, b), where=b.m),
    "correlation": lambda xp, b: xp.corrcoef(b.p, b.y)[0, 1],
    "r2": (
        lambda _, b: 1 - ((b.y - b.p) ** 2).sum() / ((b.y - b.y.mean()) ** 2).sum(),
        lambda _, b: metrics.r2_score(b.y, b.p),
    ),
    "histogram": (
        lambda _, b: jnp.bincount(b.t, length=CLASSES),
        lambda _, b: np.bincount(b.t),
    ),
    "largest_by_class": (
        lambda _, b: jax.ops.segment_max(b.p, b.t, CLASSES),
        lambda _, b: [b.p[b.t == k].max() for k in range(CLASSES)],
    ),
    "confusion": (confusion, lambda _, b: metrics.confusion_matrix(b.t, b.s)),
    "f1": (macro_f1, lambda _, b: metrics.f1_score(b.t, b.s, average="macro")),
    "matthews": (matthews, lambda _, b: metrics.matthews_corrcoef(b.t > 0, b.s > 0)),
    "guarded": (guarded, precision),
    "scanned": (over_steps, lambda _, b: np.sqrt(abs(3 * b.p.mean()))),
    "mapped": (
        lambda _, b: lax.map(jnp.sin, b.p).sum() ** 2,
        lambda _, b: np.sin(b.p).sum() ** 2,
    ),
    "token_mean": lambda xp, b: (tokens(xp, b) * b.m).sum() / b.m.sum(),
    "flat": lambda xp, b: xp.sqrt((tokens(xp, b).reshape(-1) ** 2).mean()),
    "masked": (
        lambda xp, b: Masked(tokens(xp, b), b.m),
        lambda xp, b: tokens(xp, b)[b.m].mean(),
    ),
}

INEXACT = {
    "median": lambda xp, b: xp.median(b.p),
    "first": lambda _, b: b.p[0],
    "ranks": lambda xp, b: (xp.argsort(b.p) * b.t).mean(),
    "pairs": lambda _, b: (b.p[:, None] > b.y[None, :]).mean(),
    "from_the_mean": lambda _, b: abs(b.p - b.p.mean()).mean(),
    "above_the_mean": (
        lambda _, b: b.p > b.p.mean(),
        lambda _, b: (b.p > b.p.mean()).mean(),
    ),
    "running": lambda xp, b: xp.cumsum(b.p).mean(),
    "neighbours": lambda xp, b: (b.p * xp.roll(b.p, 1)).mean(),
    "reversed": lambda _, b: (b.p * b.y[::-1]).mean(),
    "by_position": lambda xp, b: (b.p * xp.arange(b.p.shape[0])).mean(),
    "by_index": lambda _, b: b.p[b.t].mean(),
    "in_python": lambda _, b: sum(x for x in b.p) / len(b.p),
}
