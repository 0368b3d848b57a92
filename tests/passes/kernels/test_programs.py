"""Federated programs get the kernels with no edits, and work as well without them."""

import os
import re
import subprocess
import sys

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import tff_xla
from tests import programs, ways
from tests.programs import at_clients, at_server
from tff_xla._src.passes import kernels, thresholds
from tff_xla._src.passes.kernels import library
from tff_xla._src.passes.padding import buckets

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 0.1, (70, 90)).astype(np.float32)
BATCHES = fl.SequenceType(fl.TensorType(np.float32, [None, 70]))
CLIENTS = [
    [RNG.normal(size=(rows, 70)).astype(np.float32) for rows in sizes]
    for sizes in ([12, 12, 5], [1], [12, 7])
]

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or os.environ.get(library.SWITCH) == "off",
    reason="The kernels are for a CPU.",
)


def fed_avg():
    @tff_xla.computation(tff_xla.type_of(WEIGHTS), BATCHES)
    def train(w, batches):
        def step(w, x):
            return w - jax.grad(lambda w: (jax.nn.relu(x @ w) ** 2).mean())(w)

        return batches.reduce(w, step)

    @fl.federated_computation(at_server(tff_xla.type_of(WEIGHTS)), at_clients(BATCHES))
    def run(w, data):
        return fl.federated_mean(
            fl.federated_map(train, (fl.federated_broadcast(w), data))
        )

    return run


def numpy_fed_avg(start):
    trained = []
    for batches in CLIENTS:
        w = start.astype(np.float64)
        for x in batches:
            w = w - 2 * x.T @ np.maximum(x @ w, 0) / (len(x) * w.shape[1])
        trained.append(w)
    return np.mean(trained, 0)


def traced_round():
    run, data = tff_xla.to_jax(fed_avg()), tff_xla.pack(CLIENTS, BATCHES)
    return jax.jit(lambda w: run(w, data))


def test_a_round_on_short_batches(every_way):
    programs.assert_close(fed_avg()(WEIGHTS, CLIENTS), numpy_fed_avg(WEIGHTS))


def test_to_jax_calls_the_kernels_and_needs_no_buckets(compiled):
    lowered = traced_round().lower(WEIGHTS)
    assert lowered.as_text().count("@tff_xla_product") == 2
    assert "stablehlo.case" not in lowered.as_text()
    programs.assert_close(lowered.compile()(WEIGHTS), numpy_fed_avg(WEIGHTS))


@pytest.mark.parametrize(("rows", "bucketed"), [(9, True), (60, False)])
def test_only_a_population_of_short_batches_gets_buckets(
    rows, bucketed, compiled, monkeypatch
):
    monkeypatch.setattr(buckets, "_FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(buckets, "_WORK_PER_RESULT", 0)
    sizes = [64, rows, rows, rows, rows]
    clients = tff_xla.Population([[np.ones((n, 70), np.float32)] for n in sizes])
    report = str(tff_xla.explain(fed_avg(), WEIGHTS, clients[list(range(5))]))
    assert ("buckets" in report) == bucketed


def test_only_a_large_program_asks_for_huge_pages(compiled, monkeypatch):
    assert "huge_pages" not in traced_round().lower(WEIGHTS).as_text()
    monkeypatch.setattr(thresholds, "HUGE_PAGE_ELEMENTS", WEIGHTS.size)
    lowered = traced_round().lower(WEIGHTS)
    assert lowered.as_text().count("@tff_xla_huge_pages") == 1
    programs.assert_close(lowered.compile()(WEIGHTS), numpy_fed_avg(WEIGHTS))


def test_huge_pages_take_no_room_for_an_array_that_is_never_stored(compiled):
    vector = fl.TensorType(np.int32, [2**13])
    pairs = tff_xla.computation(vector)(lambda x: (x[:, None] < x[None]).sum(1))

    @fl.federated_computation(at_clients(vector))
    def run(xs):
        return fl.federated_sum(fl.federated_map(pairs, xs))

    xs = tff_xla.pack([np.arange(2**13, dtype=np.int32)] * 2, vector)
    text = jax.jit(tff_xla.to_jax(run)).lower(xs).as_text()
    [size] = re.findall(r"@tff_xla_huge_pages.*tensor<(\d+)xf32>", text)
    assert int(size) < 2**14


def test_to_jax_is_still_mapped_and_differentiated(compiled):
    run, both = traced_round(), np.stack([WEIGHTS, -WEIGHTS])
    want = np.stack(list(map(numpy_fed_avg, both)))
    programs.assert_close(jax.vmap(run)(both), want)
    # The round is homogeneous in the weights, so its slope along them is its value.
    programs.assert_close(jax.jvp(run, [WEIGHTS], [WEIGHTS]), (want[0], want[0]))
    slope = jax.grad(lambda scale: run(scale * WEIGHTS).sum())(1.0)
    np.testing.assert_allclose(slope, want[0].sum(), 1e-3)


def test_no_kernel_is_exported_or_lowered_for_a_gpu():
    with ways.compiled(1):
        run = traced_round()
        exported = export.export(run)(WEIGHTS)
        for_gpu = run.trace(WEIGHTS).lower(lowering_platforms=("cuda",))
    assert "@tff_xla_product" not in exported.mlir_module() + for_gpu.as_text()
    programs.assert_close(exported.call(WEIGHTS), numpy_fed_avg(WEIGHTS))


def test_frozen_bfloat16_weights_are_not_copied(compiled):
    layers = [jnp.full((512, 512), i / 512, jnp.bfloat16) for i in (1, 2, 4)]
    x = np.ones((4, 512), np.float32)

    @tff_xla.computation(tff_xla.type_of(layers), tff_xla.type_of(x))
    def through(layers, x):
        for w in layers:
            x = x.astype(w.dtype) @ w
        return x.astype(np.float32).mean()

    @fl.federated_computation(
        at_server(tff_xla.type_of(layers)), at_clients(tff_xla.type_of(x))
    )
    def run(layers, xs):
        return fl.federated_sum(
            fl.federated_map(through, (fl.federated_broadcast(layers), xs))
        )

    assert run(layers, [x] * 3) == 24
    assert tff_xla.explain(run, layers, [x] * 3).memory < 2 * 3 * layers[0].nbytes


@pytest.fixture
def reloading():
    kernels.status.cache_clear()
    yield
    kernels.status.cache_clear()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.setenv(library.SWITCH, " OFF"), "TFF_XLA_KERNELS is off"),
        (lambda m: m.setattr(library.zlib, "crc32", lambda _: 0), "have changed"),
    ],
    ids=["switched off", "stale"],
)
def test_explain_says_why_they_are_off(change, cause, reloading, monkeypatch):
    with monkeypatch.context() as patched:
        change(patched)
        context = tff_xla.create_sync_local_xla_execution_context(mesh=ways.mesh(2))
        assert cause in kernels.status().text
    with fl.framework.get_context_stack().install(context):
        assert cause in " ".join(str(tff_xla.explain(fed_avg())).split())
        assert "@tff_xla_product" not in traced_round().lower(WEIGHTS).as_text()


def test_a_mistyped_switch_is_refused(reloading, monkeypatch):
    monkeypatch.setenv(library.SWITCH, "avx")
    with pytest.raises(ValueError, match="must be one of off, portable, avx2"):
        tff_xla.create_sync_local_xla_execution_context()


@pytest.mark.slow
def test_the_persistent_cache_is_hit_whatever_ran_before(tmp_path):
    start = "from tests.passes.kernels.test_programs import *\n"
    start = f"import tff_xla; tff_xla.set_sync_local_xla_execution_context()\n{start}"
    before = (
        "programs.make_fed_avg()(programs.WEIGHTS, programs.make_clients([5, 9]))\n"
        "fed_avg()(WEIGHTS, CLIENTS[1:2] * 40)\n"
    )
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    files = []
    for code in (before, ""):
        command = sys.executable, "-c", f"{start}{code}fed_avg()(WEIGHTS, CLIENTS)"
        subprocess.run(command, env=os.environ | variables, check=True)
        files.append(set(os.listdir(tmp_path)))
    assert files[0] == files[1] != set()
