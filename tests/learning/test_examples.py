"""Each example algorithm equals a plain loop that follows its paper."""

import ast
import importlib
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import tff_xla

FOLDER = pathlib.Path(__file__).parents[2] / "examples/algorithms"
SCRIPTS = sorted(p.stem for p in FOLDER.glob("*.py") if p.stem != "digits")
SIZES = [37, 5, 0, 16, 20, 9, 50]
COHORTS = [[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6], [0, 2, 3, 4, 5, 6]]
RATE = 0.3

rng = np.random.default_rng(0)
DATA = [(rng.random((n, 64), np.float32), rng.integers(10, size=n)) for n in SIZES]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


class Plain:
    """The examples' network as a function of one vector, and SGD on it."""

    def __init__(self):
        self.digits = importlib.import_module("digits")
        self.model = self.digits.model()
        start, self.unravel = ravel_pytree(self.model.params)
        self.start = np.asarray(start)
        self.loss = jax.jit(lambda w, b: self.digits.loss(self.unravel(w), b)[0].mean())
        self.grad = jax.jit(jax.grad(self.loss))
        self.is_head = np.arange(len(start)) >= 64 * 32

    def sgd(self, w, client, direction=None, flip=False):
        x, y = DATA[client]
        for i in range(0, len(y), 16):
            batch = x[i : i + 16], (9 - y if flip else y)[i : i + 16]
            w = w - RATE * np.asarray((direction or self.grad)(w, batch))
        return w


def present(cohort):
    return [client for client in cohort if SIZES[client]]


def weighted(vectors):
    return np.average([*vectors.values()], 0, [SIZES[client] for client in vectors])


def fed_nova(p):
    w = p.start
    for cohort in map(present, COHORTS):
        steps = {i: -(-SIZES[i] // 16) for i in cohort}
        w = w - weighted(steps) * weighted(
            {i: (w - p.sgd(w, i)) / steps[i] for i in cohort}
        )
    return w, None


def fed_dyn(p, alpha=0.05):
    w, h, own = p.start, 0, dict.fromkeys(range(7), 0 * p.start)
    for cohort in map(present, COHORTS):
        new = {}
        for i in cohort:
            new[i] = p.sgd(
                w, i, lambda v, b, i=i, w=w: p.grad(v, b) - own[i] + alpha * (v - w)
            )
            own[i] = own[i] - alpha * (new[i] - w)
        h = h - alpha / 20 * sum(v - w for v in new.values())
        w = np.mean([*new.values()], 0) - h / alpha
    return w, own[3]


def fed_avg(p, local):
    w = p.start
    for cohort in map(present, COHORTS):
        w = weighted({i: local(w, i) for i in cohort})
    return w


def fed_sam(p):
    def direction(w, batch):
        g = p.grad(w, batch)
        return p.grad(w + 0.05 * g / np.linalg.norm(g), batch)

    return fed_avg(p, lambda w, i: p.sgd(w, i, direction)), None


def moon(p):
    last = dict.fromkeys(range(7), p.start)

    def unit(w, x):
        z = jnp.tanh(x @ p.unravel(w)["body"])
        return z / jnp.linalg.norm(z, axis=1, keepdims=True)

    @jax.jit
    @jax.grad
    def gradient(w, batch, server, previous):
        near, far = (
            jnp.exp((unit(w, batch[0]) * unit(v, batch[0])).sum(1) / 0.5)
            for v in (server, previous)
        )
        return p.loss(w, batch) - jnp.log(near / (near + far)).mean()

    def local(w, i):
        last[i] = p.sgd(w, i, lambda v, batch: gradient(v, batch, w, last[i]))
        return last[i]

    return fed_avg(p, local), last[3]


def mime(p, beta=0.5):
    w, momentum = p.start, 0
    for cohort in map(present, COHORTS):
        c = weighted({i: p.grad(w, DATA[i]) for i in cohort})

        def direction(v, batch, w=w, c=c, momentum=momentum):
            return (1 - beta) * (
                p.grad(v, batch) - p.grad(w, batch) + c
            ) + beta * momentum

        w = weighted({i: p.sgd(w, i, direction) for i in cohort})
        momentum = (1 - beta) * c + beta * momentum
    return w, None


def ditto(p):
    own = dict.fromkeys(range(7), p.start)

    def local(w, i):
        own[i] = p.sgd(own[i], i, lambda v, batch: p.grad(v, batch) + 0.5 * (v - w))
        return p.sgd(w, i)

    return fed_avg(p, local), own[3]


def fed_rep(p):
    w, own = p.start, dict.fromkeys(range(7), p.start)
    for cohort in map(present, COHORTS):
        for i in cohort:
            own[i] = np.where(p.is_head, own[i], w)
            for part in [p.is_head] * 3 + [~p.is_head]:
                own[i] = p.sgd(own[i], i, lambda v, b, part=part: p.grad(v, b) * part)
        w = np.where(p.is_head, w, np.mean([own[i] for i in cohort], 0))
    return w, own[3][p.is_head]


def dp_sgd(p):
    def direction(w, batch):
        each = (p.grad(w, (x[None], y[None])) for x, y in zip(*batch, strict=True))
        return (
            sum(g / max(1, np.linalg.norm(g) / 2) for g in map(np.asarray, each)) / 16
        )

    return fed_avg(p, lambda w, i: p.sgd(w, i, direction)), None


def top_k(p):
    errors = dict.fromkeys(range(7), 0)

    def local(w, i):
        owed = w - p.sgd(w, i) + errors[i]
        sent = owed * (abs(owed) >= np.sort(abs(owed))[-200])
        errors[i] = owed - sent
        return w - sent

    return fed_avg(p, local), errors[3]


def trained(process, cohorts=COHORTS):
    population = tff_xla.Population([list(zip(*d, strict=True)) for d in DATA])
    state = process.initialize()
    for cohort in cohorts:
        state, _ = process.next(state, population[cohort])
    return state


def assert_close(tree, vector):
    np.testing.assert_allclose(ravel_pytree(tree)[0], vector, rtol=1e-4, atol=2e-5)


SLOW = fed_dyn, fed_sam, moon, mime, ditto, dp_sgd, top_k


@pytest.mark.parametrize(
    "loop",
    [fed_nova, fed_rep, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)],
)
def test_an_example_equals_its_plain_loop(loop):
    plain, name = Plain(), loop.__name__
    options = {"noise_multiplier": 0} if loop is dp_sgd else {}
    process = getattr(importlib.import_module(name), name)(
        plain.model, shuffle=False, **options
    )
    state = trained(process, np.repeat(COHORTS, 1 + (loop is mime), 0))
    weights, own = loop(plain)
    assert_close(state.params, weights)
    if own is not None:
        assert_close(state.clients[[3]], own)


@pytest.mark.slow
def test_the_noise_of_dp_sgd_has_its_size():
    make, model = importlib.import_module("dp_sgd").dp_sgd, Plain().model
    noised, exact = (
        ravel_pytree(trained(make(model, noise_multiplier=z), [[3]]).params)[0]
        for z in (3, 0)
    )
    assert np.std(noised - exact) == pytest.approx(RATE * 3 * 2 / 16, rel=0.05)


@pytest.mark.slow
def test_krum():
    plain, example = Plain(), importlib.import_module("krum")
    attacks, w = {i: i == 4 for i in range(7)}, plain.start
    for cohort in map(present, COHORTS):
        updates = [
            (w - plain.sgd(w, i, flip=attacks[i])) * (5 if attacks[i] else 1)
            for i in cohort
        ]
        scores = [
            sum(
                sorted(np.sum((u - v) ** 2) for v in updates if v is not u)[
                    : len(cohort) - 3
                ]
            )
            for u in updates
        ]
        w = w - np.mean([updates[i] for i in np.argsort(scores)[:2]], 0)
    process = example.under_attack(
        plain.model, attacks, shuffle=False, aggregator=example.krum(1, 2)
    )
    assert_close(trained(process).params, w)


@pytest.mark.slow
def test_ifca():
    plain = Plain()
    process = importlib.import_module("ifca").ifca(plain.model, shuffle=False)
    stack = jax.vmap(lambda tree: ravel_pytree(tree)[0])
    models = list(np.asarray(stack(process.initialize().shared)))
    for cohort in map(present, COHORTS):
        best = {i: np.argmin([plain.loss(w, DATA[i]) for w in models]) for i in cohort}
        models = [
            np.mean([plain.sgd(w, i) for i in cohort if best[i] == j] or [w], 0)
            for j, w in enumerate(models)
        ]
    assert_close(stack(trained(process).shared), np.ravel(models))


def test_quantiles():
    clients, shares = [list(x[:, 0]) for x, _ in DATA], [0.1, 0.5, 0.9]
    got = importlib.import_module("quantiles").quantiles(clients, shares, 0, 1)
    want = np.quantile(np.concatenate(clients), shares, method="inverted_cdf")
    np.testing.assert_allclose(got, want, atol=1e-6)
    with pytest.raises(ValueError, match="between `low` and `high`"):
        importlib.import_module("quantiles").quantiles(clients, shares, 0, want[1])


def test_private_histogram():
    make, clients = (
        importlib.import_module("private_histogram").private_histogram,
        [list(y) for _, y in DATA],
    )
    counts = [np.bincount(y, minlength=4000) for _, y in DATA]
    want = sum(x / max(1, np.linalg.norm(x) / 5) for x in counts)
    np.testing.assert_allclose(make(4000, 5.0, 0.0)(clients, 1), want, rtol=1e-5)
    assert np.std(make(4000, 5.0, 2.0)(clients, 1) - want) == pytest.approx(
        10, rel=0.05
    )


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_is_short_and_uses_no_private_name(name):
    text = (FOLDER / f"{name}.py").read_text("utf-8")
    tree, lines = ast.parse(text), text.splitlines()
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert (
        sum(bool(x) for f in functions for x in lines[f.lineno - 1 : f.end_lineno])
        <= 40
    )
    names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert {name for name in names if name.startswith("_")} <= {"_replace"}
    assert "tff_xla._" not in text and "learning._" not in text


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_runs_as_a_script(name, tmp_path):
    command = sys.executable, FOLDER / f"{name}.py"
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "Warning" not in done.stderr and done.stdout
    shares = [float(word[:-1]) for word in done.stdout.split() if word.endswith("%")]
    assert all(share > 75 for share in shares[-1:])
    if name in ("krum", "personalisation"):  # FedAvg comes first.
        assert shares[0] < min(shares[1:])
