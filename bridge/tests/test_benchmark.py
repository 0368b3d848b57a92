"""The benchmark of TFF's programs runs, and its comparison can fail."""

import pathlib
import sys

import numpy as np

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))

from benchmarks.tff_programs import __main__ as benchmark
from benchmarks.tff_programs import tutorials


def test_reconstruction_compiles_and_has_natives_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    row, _, agrees = benchmark.compare(tutorials.reconstruction(tmp_path), 2, 2)
    assert agrees and " 0 of 2" not in row


def test_the_difference_is_relative_to_each_tensor():
    expected = [np.float32([100, 0]), np.int32(3)]
    assert benchmark.difference([np.float32([100, 25]), np.int32(3)], expected) == 0.25
    assert benchmark.difference([expected[0], np.int32(4)], expected) == np.inf
    assert benchmark.difference([expected[0] * np.nan, 3], expected) == np.inf
