"""A short run of each target. `python -m tests.fuzzing` makes longer ones."""

import random

import pytest

from tests.fuzzing import targets


def accepted(target, count):
    return [targets.TARGETS[target](random.Random(seed)) for seed in range(count)]


@pytest.mark.parametrize(
    ("target", "count"), [("load", 150), ("graph", 40), ("protocol", 300)]
)
def test_mutants_are_refused_or_work(target, count):
    assert set(accepted(target, count)) == {False, True}


def test_an_hlo_module_works_and_its_mutants_can_be_refused():
    assert targets.unchanged_hlo()
    assert not all(accepted("hlo", 2))  # Few, since each takes a process.
