"""Every public name has a docstring with its arguments, its result and an example."""

import doctest
import inspect
import re

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tff_xla
from tff_xla import data, learning

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tff_xla, tff_xla.native, learning, data)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
# What an example may use without importing it.
NAMES = {"fl": fl, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
NAMES |= {"data": data, "learning": learning, "tff_xla": tff_xla}


def with_members(value):
    own = vars(value) if inspect.isclass(value) else ()
    members = [getattr(value, name) for name in own if not name.startswith("_")]
    return [value, *(x for x in members if inspect.isroutine(x) and callable(x))]


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_results_are_described(name):
    for part in with_members(PUBLIC[name]):
        text = inspect.getdoc(part)
        assert text, part
        if inspect.isclass(part) and issubclass(part, Warning | list):
            continue
        signature = inspect.signature(part)
        described = re.findall(r"^ +\**(\w+):", text, re.M)
        assert set(signature.parameters) - {"self", *described} == set(), part
        if not inspect.isclass(part) and signature.return_annotation is not None:
            assert re.search("^(Returns|Yields):", text, re.M), part


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    if name.endswith("from_torch"):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    try:
        tff_xla.set_sync_local_xla_execution_context()
        for part in with_members(PUBLIC[name]):
            text = inspect.getdoc(part) or ""
            runner.run(doctest.DocTestParser().get_doctest(text, NAMES, name, None, 0))
    finally:
        fl.framework.set_no_default_context()
    assert runner.tries and not runner.failures
