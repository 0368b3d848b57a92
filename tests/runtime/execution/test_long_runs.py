"""Nothing piles up over many calls, and the same inputs give the same bits."""

import gc
import os
import pathlib
import subprocess
import sys
import weakref

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from benchmarks import long_runs
from tests import programs, ways
from tests.conformance import replay

CLIENTS = programs.make_clients([9, 1, 14, 6, 0, 23, 4])


def census():
    """Counts Python's objects, and XLA's arrays and executables."""
    gc.collect()
    gc.collect()  # What weak references' callbacks let go of.
    executables = jax.devices()[0].client.live_executables()
    return np.array([len(gc.get_objects()), len(jax.live_arrays()), len(executables)])


def growth(run, warm, counted):
    for number in range(1, warm + 1):
        run(number)
    before = census()
    for number in range(warm + 1, warm + counted + 1):
        run(number)
    return (census() - before) / counted


@pytest.mark.slow
def test_rounds_with_changing_cohorts_leave_nothing(compiled):
    fed_avg, population = programs.make_fed_avg(), tff_xla.Population(CLIENTS)
    rng = np.random.default_rng(0)

    def run(number):
        # The largest cohort comes first, so that nothing is compiled later.
        ids = [0, *rng.permutation(range(1, 7))[: 6 if number < 3 else number % 6]]
        cohort = population[ids] if number % 2 else [CLIENTS[i] for i in ids]
        jax.block_until_ready(fed_avg(programs.WEIGHTS, cohort))

    objects, arrays, executables = growth(run, 40, 200)
    assert objects < 1 and arrays <= 0 and executables <= 0


@pytest.mark.slow
def test_a_dropped_computation_leaves_nothing(compiled):
    objects, arrays, executables = growth(long_runs.computations(), 2, 4)
    assert objects < 30 and arrays <= 0 and executables <= 0


@pytest.mark.slow
def test_a_dropped_tensorflow_computation_leaves_nothing():
    def run(_):
        name = "aggregators/mean_next"
        replay.replay(name, lambda count: ways.create(2, None, count))

    objects, arrays, executables = growth(run, 2, 3)
    assert objects < 30 and arrays <= 0 and executables <= 0


def test_a_context_keeps_neither_a_computation_nor_its_arguments(compiled):
    fed_avg, population = programs.make_fed_avg(), tff_xla.Population(CLIENTS)
    weights = fed_avg(programs.WEIGHTS, population)
    jax.block_until_ready(fed_avg(weights, population))
    program = ways.create().program(fed_avg)
    dropped = list(map(weakref.ref, (fed_avg, population, weights["w"], program)))
    del fed_avg, population, weights, program
    gc.collect()
    assert [reference() for reference in dropped] == [None] * 4


def bits(chunk_size, history=()):
    """Returns a round's result, in a new context that has run `history` first."""
    context = tff_xla.create_sync_local_xla_execution_context(
        mesh=ways.mesh(2), chunk_size=chunk_size
    )
    fed_avg = programs.make_fed_avg()
    with fl.framework.get_context_stack().install(context):
        for clients in (*history, CLIENTS):
            weights = fed_avg(programs.WEIGHTS, clients)
    return b"".join(np.asarray(x).tobytes() for x in weights.values()).hex()


@pytest.mark.parametrize("chunk_size", [1, 3])
@pytest.mark.slow
def test_the_bits_do_not_depend_on_earlier_calls(chunk_size):
    history = [programs.make_clients(range(40), seed=1), CLIENTS[:2], CLIENTS]
    assert bits(chunk_size, history) == bits(chunk_size)


@pytest.mark.slow
def test_another_process_gives_the_same_bits():
    code = (
        "import tests.conftest, tests.runtime.execution.test_long_runs as t; "
        "print(t.bits(None))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=pathlib.Path(__file__).parents[3],
        # Sets of strings get another order, and an accelerator is shared.
        env=os.environ
        | {"PYTHONHASHSEED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        text=True,
    )
    assert printed.strip() == bits(None)
