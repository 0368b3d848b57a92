"""Long and wide programs give the right answer, with work that grows linearly."""

import sys

import numpy as np
import pytest

from benchmarks import large_programs
from tff_xla._src.compiler import planning as compiler
from tff_xla._src.compiler.planning import stages

pytestmark = pytest.mark.usefixtures("compiled")

ANSWERS = {
    "steps": lambda n: 6.0 + 3 * n,
    "stages": lambda n: 12 - 6 * 0.5 ** (n - 1),
    "nodes": lambda n: n + 1.0,
    "tensors": lambda n: {f"w{i:05}": [i + 14 / 6] * 2 for i in range(n)},
}


def counting_calls(fn):
    """Returns the result, and how many Python and C functions it took."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        return fn(), calls
    finally:
        sys.setprofile(before)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param("steps", 10, marks=pytest.mark.slow),
        ("stages", 1),
        ("nodes", 50),
        pytest.param("tensors", 3, marks=pytest.mark.slow),
    ],
)
def test_each_further_part_costs_the_same(name, size):
    def first_call(size):
        computation, args = getattr(large_programs, name)(size)
        result, calls = counting_calls(lambda: computation(*args))
        want = ANSWERS[name](size)
        if name == "tensors":
            assert list(result) == list(want)
            result, want = list(result.values()), list(want.values())
        np.testing.assert_allclose(result, want, rtol=1e-5)
        return calls

    _, small, middle, large = (first_call(n * size) for n in (1, 1, 2, 4))
    assert large - middle < 2.1 * (middle - small)


@pytest.mark.parametrize("name", ["steps", "tensors", "nodes"])
@pytest.mark.slow
def test_planning_is_linear_beyond_the_depth_of_the_stack(name):
    def plan(size):
        proto = getattr(large_programs, name)(size)[0].to_proto()
        return counting_calls(lambda: stages.into_stages(compiler.make_plan(proto)))[1]

    assert plan(1200) < 4.1 * plan(300)
