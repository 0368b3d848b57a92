"""A small least-squares problem, and its gradient in NumPy."""

import functools

import numpy as np

import tff_xla
from tff_xla import learning

START = np.array([0.5, -0.25, 1.0], np.float32)
SIZES = {"ann": 7, "bob": 3, "cat": 0, "dan": 9, 5: 4}
COHORTS = [["ann", "bob", "cat"], ["dan", 5, "ann"], [5, "cat", "dan"]]


def _examples(seed, size):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 3))
    return x, x @ rng.normal(1, 0.5, 3)


DATA = {name: _examples(i, size) for i, (name, size) in enumerate(SIZES.items())}


@functools.cache
def population():
    return tff_xla.Population({k: zip(*v, strict=True) for k, v in DATA.items()})


def loss(w, batch):
    error = batch[0] @ w - batch[1]
    return error**2 / 2, {"error": abs(error)}


def model():
    return learning.Model(loss, START, DATA["ann"])


def trained_on(cohorts, process, rounds, **options):
    options |= {"sampler": lambda round, _: cohorts[round - 1], "progress": False}
    return learning.train(process, population(), rounds=rounds, **options)


def gradient(w, x, y):
    return x.T @ (x @ w - y) / len(y)


def batches(client, size=4):
    x, y = DATA[client]
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(y), size)]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-6)
