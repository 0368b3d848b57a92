import psutil
import pytest
import tensorflow_federated as tff

import tff_xla_bridge
from tff_xla_bridge._src.splitting import computations


@pytest.fixture(scope="session")
def native():
    return tff.backends.native.create_sync_local_cpp_execution_context(3)


@pytest.fixture(scope="session")
def bridge():
    return tff_xla_bridge.create_sync_local_cpp_execution_context(3, strict=True)


@pytest.fixture(scope="session")
def lenient():
    return tff_xla_bridge.create_sync_local_cpp_execution_context(3)


@pytest.fixture
def echoes(monkeypatch):
    """Makes a returned dataset show what the worker read, even if it is shuffled."""
    monkeypatch.setattr(computations.Computation, "check_passes", lambda _: None)
    monkeypatch.setattr(computations.rereading, "rereads_its_own", lambda *_: False)


@pytest.fixture(scope="session", autouse=True)
def _end_native_workers():
    """Native leaves its worker behind, which would hold the output open."""
    yield
    for child in psutil.Process().children():
        if child.name() == "worker_binary":
            child.kill()


@pytest.fixture(scope="session")
def compiled():
    return tff_xla_bridge.create_sync_local_cpp_execution_context(
        3, require_compiled=True
    )
