"""What is off on a CPU is told once, and the kernels stay on a newer JAX if right."""

import warnings

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from tff_xla._src.passes import kernels
from tff_xla._src.passes.kernels import library
from tff_xla._src.runtime.devices import kernel_check, meshes
from tff_xla._src.runtime.execution import slowness

pytestmark = pytest.mark.skipif(
    not meshes.choose(None, None).options.kernels, reason="The kernels are off."
)


@pytest.fixture(autouse=True)
def afresh():
    yield
    slowness._once.cache_clear()
    kernel_check._agree.cache_clear()


@pytest.fixture
def newer_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))


def told(width, clients):
    """Returns the warnings of a round of products, in a new context."""
    square = tff_xla.computation(lambda x: x @ x)
    total = fl.federated_computation(
        lambda x: fl.federated_sum(fl.federated_map(square, x)),
        fl.FederatedType(fl.TensorType(np.float32, [width, width]), fl.CLIENTS),
    )
    context = tff_xla.create_sync_local_xla_execution_context()
    with (
        fl.framework.get_context_stack().install(context),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        result = total([np.ones((width, width), np.float32)] * clients)
    np.testing.assert_array_equal(result, width * clients)
    return [str(w.message) for w in caught if w.category is RuntimeWarning]


def test_a_large_model_is_told_once_that_the_kernels_are_missing(monkeypatch):
    monkeypatch.setattr(library, "_path", lambda name: None)
    monkeypatch.setattr(kernels, "status", library.status.__wrapped__)
    assert told(4, 2) == []
    monkeypatch.setenv(library.SWITCH, "off")
    assert told(128, 2) == []
    monkeypatch.delenv(library.SWITCH)
    [message] = told(128, 2)
    assert "were not built" in message and "C++ compiler" in message
    assert told(128, 2) == []


def test_a_newer_jax_keeps_the_kernels_and_tells_of_the_tuning(newer_jax):
    assert kernel_check.status() == kernels.status()
    assert told(4, 2) == []
    [message] = told(4, 100)
    assert "not tuned" in message and "Install" in message


@pytest.mark.parametrize("kernel", ["product", "max_pool", "random_bits", "sort"])
def test_a_newer_jax_loses_kernels_that_are_wrong(newer_jax, monkeypatch, kernel):
    call = library.call

    def wrong(name, *args, **options):
        result = call(name, *args, **options)
        return result * 2 if name == kernel else result

    monkeypatch.setattr(library, "call", wrong)
    assert "failed a check" in kernel_check.status().text
    assert not meshes.choose(None, None).options.kernels
