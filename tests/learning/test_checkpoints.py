"""Resuming, the checkpoints' format, and what is refused."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import ways
from tests.learning import killed, regression
from tff_xla import learning

HERE = pathlib.Path(__file__).parent


def arrays(state):
    store = state.clients
    return jax.device_get(state._replace(clients=store.stacked(regression.SIZES)))


@pytest.fixture(scope="module")
def whole():
    with ways.compiled():
        return killed.train(None)


@pytest.mark.slow
def test_a_run_that_is_killed_twice_ends_with_the_same_bits(whole, tmp_path):
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for when, newest in ("between", 2), ("writing", 4):
        command = [sys.executable, "-m", "tests.learning.killed", tmp_path, when]
        child = subprocess.run(command, cwd=HERE.parents[1], env=environment)
        assert child.returncode == -signal.SIGKILL
        assert learning.load_checkpoint(tmp_path, whole[0])[0] == newest
    assert list(tmp_path.glob("round_6*/arrays*/*"))  # The write had begun.
    state, history = killed.train(tmp_path)
    chex.assert_trees_all_equal(arrays(state), arrays(whole[0]))
    assert history == whole[1]
    assert sorted(os.listdir(tmp_path)) == ["round_6", "round_7"]


@pytest.mark.slow
def test_a_run_goes_on_with_another_number_of_devices(whole, tmp_path):
    killed.train(tmp_path, rounds=4)
    with ways.compiled(1):
        state, _ = killed.train(tmp_path)
    chex.assert_trees_all_close(arrays(state), arrays(whole[0]), atol=1e-5)


def test_version_1_opens_for_ever(tmp_path):
    """It holds 4 rounds of `killed.train`, on 2 CPU devices. Never write it again."""
    shutil.copytree(HERE / "data" / "checkpoint_1", tmp_path, dirs_exist_ok=True)
    number, state = learning.load_checkpoint(tmp_path, killed.process().initialize())
    assert (number, state.round, state.seed) == (4, 4, 3)
    assert state.clients.ids == ("bob", "dan", "ann", 5)
    regression.assert_close(state.params, [0.886319, 0.148968, 1.362569])
    # SCAFFOLD keeps the server's variate at the mean of the clients'.
    regression.assert_close(state.shared, np.mean(state.clients[regression.SIZES], 0))


@pytest.mark.slow
def test_a_run_resumes_from_version_1(tmp_path):
    shutil.copytree(HERE / "data" / "checkpoint_1", tmp_path, dirs_exist_ok=True)
    _, history = killed.train(tmp_path, rounds=5)
    assert [row["round"] for row in history] == [1, 2, 3, 4, 5]


def test_any_pytree_comes_back_with_its_types(tmp_path):
    def state(n):
        store = learning.ClientStore({"w": jnp.zeros(2, jnp.bfloat16)})
        ids = ["é/'", 5, ("a", b"b")][:n]
        return {
            "key": jax.random.key(n),
            "plain": (n, n / 2, None, np.int64(2**40 * n), np.zeros((0, 2), bool)),
            "stores": [store.updated(ids, [{"w": [i, n]} for i in range(n)]), store],
        }

    learning.save_checkpoint(tmp_path, 0, state(3))
    number, got = learning.load_checkpoint(str(tmp_path), state(0))
    assert number == 0 and got["key"] == jax.random.key(3)
    assert (
        got["plain"][:4] == (3, 1.5, None, 2**40 * 3) and type(got["plain"][0]) is int
    )
    assert got["plain"][4].shape == (0, 2)
    assert [store.ids for store in got["stores"]] == [("é/'", 5, ("a", b"b")), ()]
    stacked = got["stores"][0].stacked([5, "other"])["w"]
    assert stacked.tolist() == [[1, 3], [0, 0]] and stacked.dtype == jnp.bfloat16
    with pytest.raises(FileExistsError, match="already has round 0"):
        learning.save_checkpoint(tmp_path, 0, state(0))
    with pytest.raises(TypeError, match="only numbers"):
        learning.save_checkpoint(tmp_path, 1, [object()])
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        learning.load_checkpoint(tmp_path / "elsewhere", state(0))


@pytest.mark.slow
def test_damage_to_any_file_is_an_error_or_does_no_harm(tmp_path):
    state = {"w": np.random.default_rng(0).normal(size=2000)}
    learning.save_checkpoint(tmp_path, 1, state)
    errors = []
    for path in [p for p in tmp_path.rglob("*") if p.is_file()]:
        data = path.read_bytes()
        half = len(data) // 2
        flipped = data[:half] + bytes([data[half] ^ 1]) + data[half + 1 :]
        for damaged in data[:half], flipped, None:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            try:
                chex.assert_trees_all_equal(
                    learning.load_checkpoint(tmp_path, state), (1, state)
                )
            except ValueError as error:
                errors.append(str(error))
        path.write_bytes(data)
    assert len(errors) >= 4
    assert all("round_1 is truncated or corrupt" in error for error in errors)


@pytest.mark.parametrize("version", [2, "one"])
def test_an_unknown_version_is_refused(tmp_path, version):
    learning.save_checkpoint(tmp_path, 1, [0])
    path = tmp_path / "round_1" / "manifest" / "metadata"
    path.write_text(json.dumps({"version": version}))
    with pytest.raises(ValueError, match=f"format version {version!r}.*Upgrade"):
        learning.load_checkpoint(tmp_path, [0])


class Counting:
    settings = {"mu": 0.5}  # noqa: RUF012

    def __init__(self, step=1.0, size=2):
        self.step, self.size = step, size

    def initialize(self, seed):
        return {"w": np.zeros(self.size)}

    def next(self, state, cohort):
        return {"w": state["w"] + self.step}, {}


def test_another_runs_checkpoint_is_refused_or_warned_of(tmp_path):
    def train(process, clients=3, **changes):
        settings = {"rounds": 2, "cohort_size": 2, "progress": False} | changes
        return learning.train(process, [0] * clients, checkpoints=tmp_path, **settings)

    train(Counting())
    other = Counting()
    other.settings = {"mu": 0.1}
    for process, changes, message in [
        (Counting(), {"seed": 1}, "its seed is 0, not 1"),
        (Counting(), {"cohort_size": 3}, "its cohort_size is 2, not 3"),
        (Counting(), {"clients": 4}, "of the ids"),
        (Counting(), {"rounds": 1}, "past the 1 asked for"),
        (other, {}, "its mu is 0.5, not 0.1"),
        (Counting(size=3), {}, r"another model or process: for w .*\[2\].*\[3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(process, **changes)
    with pytest.warns(UserWarning, match="first round now moves"):
        state, _ = train(Counting(step=2.0), rounds=3)
    assert state["w"].tolist() == [4, 4]
