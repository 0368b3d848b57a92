import os

import hypothesis
import jax
import pytest

import tff_xla
from tests import ways

jax.config.update("jax_num_cpu_devices", 8)
# The workers share one GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# On some CPUs oneDNN replaces TensorFlow's kernels, and differs at ties and infinities.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
os.environ["KERAS_BACKEND"] = "jax"
# As in a user's program, the first context starts JAX.
tff_xla.create_sync_local_xla_execution_context()
if jax.default_backend() != "cpu":  # The references are not rounded to TF32.
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def compiled():
    with ways.compiled():
        yield


@pytest.fixture(params=ways.WAYS)
def every_way(request):
    with ways.WAYS[request.param]():
        yield
