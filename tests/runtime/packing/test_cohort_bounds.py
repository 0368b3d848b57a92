"""A cohort of a population is bounded by its own clients, in few programs."""

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from tests import programs, ways

GRIDS = fl.SequenceType(fl.TensorType(np.float32, [None, None]))


def grids(*shapes):
    return [np.arange(np.prod(s), dtype=np.float32).reshape(s) % 7 for s in shapes]


def summary(batches):
    return batches.reduce(0.0, lambda t, x: t / 2 + x[-1].mean() + x.sum(0).max())


def numpy_summary(batches):
    total = 0.0
    for x in batches:
        total = total / 2 + x[-1].mean() + x.sum(0).max()
    return np.float32(total)


@pytest.mark.parametrize("way", ["loop", "chunks"])
def test_cohorts_with_and_without_the_long_clients(way):
    clients = [
        grids((300, 2)),
        grids((20, 3), (5, 9)),
        [],
        grids((2, 200)),
        grids((1, 1)),
    ]
    population, run = tff_xla.Population(clients), programs.on_each(summary, GRIDS)
    with ways.WAYS[way]():
        for ids in ([1, 2, 4], [0, 1], [4, 3], [2]):
            want = [numpy_summary(clients[i]) for i in ids]
            programs.assert_close(run(population[ids]), want)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_long_client_adds_no_scratch_to_other_cohorts(shuffled, compiled):
    if shuffled:
        clients, long = [np.ones(8 + i, "f") for i in range(4)], np.ones(200_000, "f")
        run = programs.on_each(
            lambda xs: xs.shuffle(jax.random.key(0)).reduce(
                0.0, lambda t, x: t / 2 + x
            ),
            fl.SequenceType(np.float32),
        )
    else:
        clients, long = (
            [grids((8, 8), (3 + i, 8)) for i in range(4)],
            grids((25_000, 8)),
        )
        run = programs.on_each(
            lambda xs: xs.reduce(0.0, lambda t, x: t + x.sort(0)[0].sum()), GRIDS
        )
    population, data = tff_xla.Population([*clients, long]), 800_000
    without, with_it = (tff_xla.explain(run, population[:n]).memory for n in (4, 5))
    assert with_it - without > data / 2


def test_ordinary_cohorts_share_their_programs(compiled):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(np.log(40), 0.8, 300).astype(int) + 1
    population = tff_xla.Population([grids((n, 2)) for n in sizes])
    run = programs.on_each(summary, GRIDS)
    with ways.counting_compilations() as compilations:
        for _ in range(50):
            run(population[rng.choice(300, 20, replace=False)])
    assert len(compilations) <= 2
