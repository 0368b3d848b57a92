"""What a type checker tells users."""

import pathlib
import re
import subprocess
import sys

import pytest

# Each line that ends in a comment has that error, and no other line has any.
USER = """
import jax
import optax
from tff_xla import learning

def loss(w: jax.Array, x: jax.Array, *, key: jax.Array) -> jax.Array:
    return w * x

def no_batch(w: jax.Array) -> jax.Array:
    return w

class Counting:
    def initialize(self, seed: int) -> int:
        return 0
    def next(self, state: int, cohort: object) -> tuple[int, dict[str, float]]:
        return state + 1, {}

model = learning.Model(loss, 0.0, [0.0])
clients = learning.population([1.0, 2.0], learning.split_iid(2, 2))
process = learning.fed_avg(model, optax.sgd(1), batch_size=1, aggregator=learning.mean)
state: learning.State = learning.train(process, clients, rounds=1)[0]
count: int = learning.train(Counting(), [[1.0]], rounds=1)[0]
metric: jax.Array = process.next(state, clients[:1])[1]["loss"]
learning.Model(no_batch, 0.0, [0.0])  # arg-type
learning.fed_avg(model, 0.1, batch_size=1)  # arg-type
learning.clip(1.0, "median")  # arg-type
learning.train(model, clients, rounds=1)  # arg-type
process.next(state, 3)  # arg-type
learning.train(process, clients, rounds=1)[0].weights  # attr-defined
"""


@pytest.mark.slow
def test_mypy_accepts_right_uses_and_finds_wrong_ones(tmp_path):
    (tmp_path / "user.py").write_text(USER)
    command = sys.executable, "-m", "mypy", tmp_path / "user.py"
    root = pathlib.Path(__file__).parents[2]
    report = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True).stdout
    found = re.findall(r"user\.py:(\d+): error: .*\[(.*)\]$", report, re.M)
    lines = enumerate(USER.splitlines(), 1)
    assert found == [(str(i), x.split("# ")[1]) for i, x in lines if "# " in x], report
