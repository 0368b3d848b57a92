"""What takes real processes: several hosts, late devices, and JAX's start."""

import contextlib
import json
import os
import pathlib
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests import programs
from tests.runtime.devices import host

ROOT = pathlib.Path(__file__).parents[3]

pytestmark = pytest.mark.slow


def run_together(*commands):
    """Returns the output of Python processes that run at the same time."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [process.communicate(timeout=400)[0] for process in processes]


def run_hosts(scenario, count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    commands = [
        ["-m", "tests.runtime.devices.host", scenario, port, count, i]
        for i in range(count)
    ]
    found = [re.search("^report (.*)", out, re.M) for out in run_together(*commands)]
    return [match and json.loads(match[1]) for match in found]


@pytest.mark.parametrize("count", [2, 3])
def test_several_hosts(count):
    reports = run_hosts("train", count)
    want = programs.WEIGHTS
    for ids in host.COHORTS:
        want = programs.numpy_fed_avg(want, [host.CLIENTS[i] for i in ids])
    for index, report in enumerate(reports):
        for way in ("loaded", "packed", "lists"):
            programs.assert_close(
                {k: np.array(v) for k, v in report[way].items()}, want
            )
        own = [
            client
            for ids in host.COHORTS
            for client in ids[
                len(ids) * index // count : len(ids) * (index + 1) // count
            ]
        ]
        assert report["loads"] == own
        assert report["stayed"]
        assert report["clients"] == [list(range(0, 8 * n, 8)) for n in range(5, 0, -1)]
        assert report["ordered"] == [[[3, 1, 4, 1, 5], 5, 14], [[7], 7, 7]]
        assert "client 3" in report["check"]
        assert report["one sequence"] == 3
        for mismatch in ("programs", "cohorts", "models", "own seeds", "sequences"):
            assert "All hosts must make the same calls" in report[mismatch]
        assert "no such folder" in report["loader"]
        assert report["afterwards"] == [2]


def test_a_killed_host_fails_the_others():
    survivor, victim = run_hosts("killed", 2)
    assert victim is None
    assert "Gloo" in survivor


def test_a_late_device_does_not_abort_the_process():
    commands = [
        ["-m", "tests.runtime.devices.late", 70, order]
        for order in ("started", "fresh")
    ]
    assert run_together(*commands) == ["3.0\n", "3.0\n"]


def test_importing_changes_nothing_and_a_context_uses_each_core():
    code = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import tff_xla
assert before == (dict(os.environ), dict(jax.config.values))
assert "tensorflow" not in sys.modules
tff_xla.set_sync_local_xla_execution_context()
assert os.environ.get("XLA_FLAGS", "") == before[0].get("XLA_FLAGS", "")
print(jax.device_count())
"""
    assert run_together(["-c", code]) == [f"{len(os.sched_getaffinity(0))}\n"]


def test_xla_flags_may_name_a_file(tmp_path):
    (file := tmp_path / "flags").write_text("--xla_force_host_platform_device_count=37")
    code = f"""
import os, jax, tff_xla
os.environ["XLA_FLAGS"] = {str(file)!r}
context = tff_xla.create_sync_local_xla_execution_context()
assert os.environ["XLA_FLAGS"] == {str(file)!r}
assert not context.devices.split_at_collectives  # Our own flags apply too.
print(len(jax.devices("cpu")))
"""
    assert run_together(["-c", code]) == ["37\n"]
