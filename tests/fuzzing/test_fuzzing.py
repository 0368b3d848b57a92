"""A short run of each target. `python -m tests.fuzzing` makes longer ones."""

import random

import pytest

from tests.fuzzing.targets import TARGETS


@pytest.mark.parametrize(
    ("target", "count"), [("load", 150), ("graph", 40), ("hlo", 2), ("protocol", 300)]
)
def test_mutants_are_refused_or_work(target, count):
    accepted = [TARGETS[target](random.Random(seed)) for seed in range(count)]
    assert not all(accepted)
    assert any(accepted) or target == "hlo"  # Each of those takes a process.
