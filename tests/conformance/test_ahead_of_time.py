"""Compiles the corpus for an H100 without one, given the extra `cuda12` or `cuda13`."""

import dataclasses
import functools
import importlib.util
import warnings

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import tff_xla
from tests import ways
from tests.conformance import replay
from tff_xla._src.runtime.execution import executable

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu"
    or not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)),
    reason="It needs XLA's CUDA plug-in, and no GPU.",
)

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_block_limit: 1024 threads_per_core_limit: 2048 threads_per_warp: 32
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", replay.SAMPLE)
def test_each_program_compiles_for_gpus_too(name, count, monkeypatch):
    monkeypatch.setenv("TFF_XLA_FORCE_ACCELERATOR", "1")
    cards = topologies.get_topology_desc(
        "", "cuda", target_config=H100, topology=f"1x1x{count}"
    )
    mesh = jax.sharding.Mesh(np.array(cards.devices), ("clients",))
    original, texts = executable.Executable.__init__, []

    def for_both(self, plan, where, inputs):
        """The cards are not there to run theirs, so the CPUs go on with the case."""
        options = dataclasses.replace(where.options, mesh=mesh)
        original(self, plan, dataclasses.replace(where, options=options), inputs)
        texts.extend(program.as_text() for program in self.programs)
        original(self, plan, where, inputs)

    create = functools.partial(
        tff_xla.create_sync_local_xla_execution_context, mesh=ways.mesh(count)
    )
    monkeypatch.setattr(executable.Executable, "__init__", for_both)
    with warnings.catch_warnings(action="ignore", category=tff_xla.FallbackWarning):
        replay.replay(name, create)
    if not texts:
        pytest.skip("It has no program.")
    assert all("is_scheduled=true" in text for text in texts)
