"""A few of the runs that `whole_runs.py` draws."""

import pytest

from tests.learning import whole_runs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_run_has_the_weights_of_a_plain_loop_and_the_epsilon_by_hand(seed, tmp_path):
    whole_runs.check(seed, tmp_path)
