"""Calls that skip packing or compiling give what the long way gives."""

import gc
import subprocess
import sys
import weakref

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, WEIGHTS, at_clients, at_server
from tff_xla._src.runtime.packing import buffers, packer


@pytest.fixture
def packed(monkeypatch):
    """Gets an entry for each call that is packed."""
    calls, pack = [], packer.Packer.pack
    monkeypatch.setattr(
        packer.Packer, "pack", lambda *args: calls.append(1) or pack(*args)
    )
    return calls


@pytest.mark.parametrize(
    ("devices", "chunk_size"),
    [pytest.param(1, 1, marks=pytest.mark.slow), (3, 1), (3, 2)],
)
def test_new_values_in_the_same_shapes(devices, chunk_size, packed):
    shift = tff_xla.computation(lambda s, x, n: s + x * n, np.float32, ROWS, np.int32)

    @fl.federated_computation(
        at_clients(ROWS), at_server(np.float32), at_clients(np.int32)
    )
    def shifted(x, s, n):
        return fl.federated_map(shift, (fl.federated_broadcast(s), x, n))

    rng, calls = np.random.default_rng(0), []
    with ways.compiled(devices, chunk_size):
        for shape in [(7, 2)] * 4 + [(7, 3), (5, 3), (7, 2)]:
            x, s = rng.normal(size=shape).astype(np.float32), rng.normal()
            n = rng.integers(9, size=len(x))
            calls.append((shifted(list(x), s, n), list(s + x * n[:, None])))
    for got, want in calls:
        programs.assert_close(got, want)
    assert len(packed) == 5


def test_the_same_cohort_again_and_then_another(compiled, packed):
    clients, fed_avg = programs.make_clients([5, 9, 0, 3]), programs.make_fed_avg()
    other = programs.make_clients([5, 9, 0, 3], seed=1)
    first, second = tff_xla.Population(clients), tff_xla.Population(other)
    got = want = WEIGHTS
    calls = [(first, clients, [0, 1])] * 3 + [(second, other, [0, 1])] * 3
    for population, data, ids in [*calls, (second, other, [3, 1])]:
        got = fed_avg(got, population[ids])
        want = programs.numpy_fed_avg(want, [data[i] for i in ids])
        programs.assert_close(got, want)
    assert len(packed) == 5


@pytest.mark.slow
def test_a_dropped_population_is_freed(compiled):
    population, fed_avg = (
        tff_xla.Population(programs.make_clients([5, 9])),
        programs.make_fed_avg(),
    )
    for _ in range(3):
        jax.block_until_ready(fed_avg(WEIGHTS, population))
    [[data]] = population._store._by_type.values()
    [resident] = buffers._residents[data].values()
    rows = weakref.ref(resident.columns[0].rows)
    del population, data, resident
    gc.collect()
    assert rows() is None


CACHED = """
import sys, jax, tff_xla
from tests import programs

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
tff_xla.set_sync_local_xla_execution_context()
for _ in range(int(sys.argv[2])):  # What was traced before must not matter.
    programs.make_fed_avg()
result = programs.make_fed_avg()(programs.WEIGHTS, programs.make_clients([9, 2, 5]))
print(sum(event.endswith("cache_misses") for event in events), result["w"].tolist())
"""


@pytest.mark.slow
def test_another_process_finds_the_program_in_the_persistent_cache(tmp_path):
    def run(earlier):
        command = [sys.executable, "-c", CACHED, tmp_path, str(earlier)]
        return subprocess.check_output(command, text=True).split(" ", 1)

    (cold, want), (warm, got) = run(0), run(2)
    assert (int(cold) > 0, warm, got) == (True, "0", want)
