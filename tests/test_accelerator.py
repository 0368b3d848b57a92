"""What a GPU or a TPU needs. Without one, a CPU takes its path."""

import contextlib
import os
import pathlib
import re
import subprocess
import sys

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from benchmarks import accelerator
from tests import contexts, programs
from tests.conformance import replay
from tests.programs import WEIGHTS, at_clients
from tff_xla._src.runtime import executable

WIDE = re.compile(r"tensor<(?:\d+x)*(?:u?i64|f64)>")


@pytest.fixture
def create(monkeypatch):
    monkeypatch.setenv("TFF_XLA_FORCE_ACCELERATOR", "1")
    return lambda devices=1, count=0: tff_xla.create_sync_local_xla_execution_context(
        count, mesh=contexts.mesh(devices)
    )


@pytest.fixture
def forced(create):
    with fl.framework.get_context_stack().install(create()):
        yield


def wide_values(text):
    """Lists the operations with a 64-bit operand or result; attributes do not count."""
    lines = (
        re.sub(r"dense<[^>]*> : tensor<\S*>(?!$)", "", x) for x in text.splitlines()
    )
    return [line.strip() for line in lines if WIDE.search(line)]


def names_64_bits(name):
    case = replay.CASES[name]
    return "64" in str(case)


@pytest.mark.parametrize("name", [n for n in replay.CASES if not names_64_bits(n)])
def test_no_program_has_64_bits_unasked(name, create, monkeypatch):
    found, original = [], executable.Executable._compile

    def lowered(self, traced):
        for platform in ("cuda", "tpu"):
            found.extend(
                wide_values(traced.lower(lowering_platforms=[platform]).as_text())
            )
        return original(self, traced)

    monkeypatch.setattr(executable.Executable, "_compile", lowered)
    replay.replay(name, lambda count: create(2, count))
    assert found[:3] == []


def test_poisson_cohorts_compile_three_times_at_most(forced):
    rng, fed_avg = np.random.default_rng(0), programs.make_fed_avg()
    clients = programs.make_clients(rng.integers(1, 30, 1000))
    population = tff_xla.Population(clients)
    with contexts.counting_compilations() as compilations:
        for _ in range(100):
            ids = np.flatnonzero(rng.random(1000) < 0.05)
            got = fed_avg(WEIGHTS, population[ids])
    assert len(compilations) <= 3
    want = programs.numpy_fed_avg(WEIGHTS, [clients[i] for i in ids])
    programs.assert_close(got, want)


def bounded_sum():
    return fl.federated_computation(
        lambda x: fl.federated_secure_sum(x, 9), at_clients(np.int32)
    )


def test_a_deferred_check_is_raised_by_the_next_call(forced):
    total, good = bounded_sum(), tff_xla.Population({"x": 1, "y": 2})
    with tff_xla.deferred_checks():
        assert total(good) == 3
        total(tff_xla.Population({"ann": 1, "bob": 10}))
        with pytest.raises(ValueError, match=r"On client 1 \(id 'bob'\)"):
            total(good)
        assert total(good) == 3


@pytest.mark.parametrize("inner", [contextlib.nullcontext, tff_xla.deferred_checks])
def test_the_last_check_is_raised_at_the_end_of_the_block(forced, inner):
    total, returned = bounded_sum(), []
    with (
        pytest.raises(ValueError, match="On client 0"),
        tff_xla.deferred_checks(),
        inner(),
    ):
        returned.append(total([10, 1]))
    assert returned
    with pytest.raises(ValueError, match="On client 0"):
        total([10, 1])


OUT_OF_MEMORY = """
import jax.numpy as jnp, numpy as np, pytest, tff_xla
from tests import programs

tff_xla.set_sync_local_xla_execution_context(chunk_size=4096)
def largest(x):  # It holds 64 MB.
    return jnp.sort(x + jnp.arange(2**24, dtype=np.float32) % 7)[-1]
with pytest.warns(RuntimeWarning, match="do not fit"):
    assert programs.on_each(largest, np.float32)(range(48)) == list(range(6, 54))
"""


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="It needs a GPU.")
def test_a_chunk_that_overflows_the_card_is_halved():
    total = jax.devices()[0].memory_stats()["bytes_limit"] / 0.75
    share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{2e9 / total:.4f}"}
    root = pathlib.Path(__file__).parents[1]
    command = [sys.executable, "-c", OUT_OF_MEMORY]
    subprocess.run(command, cwd=root, env=os.environ | share, check=True)


def test_the_report_keeps_what_a_stopped_run_has(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "_GRACE", 0)
    ready = "print('half'); import os, signal; os.kill(os.getppid(), signal.SIGINT)"
    stages = [
        accelerator.Stage("tests", [["-c", "print('3 passed')"]], 1),
        accelerator.Stage("search", [["-c", f"{ready}; signal.pause()"]], 1),
        accelerator.Stage("benchmark", [["-c", "print('late')"]], 1),
    ]
    run = accelerator.Run("A card", stages, tmp_path)
    assert not run.run(300)
    text = run.report.read_text()
    assert re.search(r"(?s)Tests: passed.*3 passed.*Search: stopped.*half", text)
    assert "Benchmark: not started" in text
