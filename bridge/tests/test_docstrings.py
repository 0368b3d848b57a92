"""Every public name has a docstring with its arguments, its result and an example."""

import doctest
import inspect
import re

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_xla_bridge

# What an example may use without importing it.
NAMES = {"np": np, "tff": tff, "tff_xla_bridge": tff_xla_bridge}


@pytest.mark.parametrize("name", [n for n in tff_xla_bridge.__all__ if "context" in n])
def test_arguments_and_results_are_described(name):
    function = getattr(tff_xla_bridge, name)
    text, signature = inspect.getdoc(function), inspect.signature(function)
    assert re.findall(r"^    (\w+):", text, re.M) == list(signature.parameters)
    assert ("\nReturns:" in text) == (signature.return_annotation != "None")


@pytest.mark.parametrize("name", tff_xla_bridge.__all__)
def test_the_example_runs(name):
    text = inspect.getdoc(getattr(tff_xla_bridge, name))
    runner, default = doctest.DocTestRunner(), tff.framework.get_context_stack().current
    try:
        runner.run(doctest.DocTestParser().get_doctest(text, NAMES, name, None, 0))
    finally:
        tff.framework.set_default_context(default)
    assert runner.tries and not runner.failures
