"""What a type checker tells users, and that the ready algorithms are as a user's."""

import ast
import inspect
import pathlib
import re
import subprocess
import sys

import pytest

from tff_xla import learning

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


# What a ready algorithm may import beside public names. None of it can reach into a
# process: these are annotations, checks of arguments, and plain JAX, optax or NumPy.
HELPERS = {
    *("AggregatorLike", "Cohort", "Filter", "Given", "OptimizerLike", "PyTree"),
    *("Arrivals", "REPLACE", "_checks", "difference", "is_finite", "look_up", "made"),
    *("promoted", "with_term"),
}
READY = [
    name
    for name in learning.__all__
    if inspect.isfunction(fn := getattr(learning, name))
    and inspect.signature(fn).return_annotation is learning.Process
    and fn is not learning.algorithm
]


@pytest.mark.parametrize("name", READY)
def test_a_ready_algorithm_uses_only_what_a_user_has(name):
    source = pathlib.Path(inspect.getfile(getattr(learning, name))).read_text("utf-8")
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module, names) if module.startswith("tff_xla"):
                assert {x.name for x in names} <= {*learning.__all__, *HELPERS}
            case ast.Import(names):
                assert not any(x.name.startswith("tff_xla.") for x in names)
            case ast.Attribute(attr=attr):
                assert attr == "_replace" or not attr.startswith("_")
            case ast.ClassDef(bases=bases):
                assert "Process" not in map(ast.unparse, bases)
            case ast.Name(id=word):
                assert word not in ("getattr", "setattr", "vars")
