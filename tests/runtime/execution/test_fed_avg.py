"""The round that the project is for: its answer, its program and its cost."""

import functools
import gc
import re

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import WEIGHTS, at_clients, at_server
from tff_xla._src.runtime.client_data import arguments

fed_avg = programs.make_fed_avg()


@pytest.mark.parametrize(
    "sizes",
    [
        [9, 0, 4, 1, 14, 2, 3, 8, 8, 5, 23],
        pytest.param([3], marks=pytest.mark.slow),
        pytest.param([4, 8], marks=pytest.mark.slow),
    ],
)
def test_equals_numpy(every_way, sizes):
    clients = programs.make_clients(sizes)
    want = programs.numpy_fed_avg(WEIGHTS, clients)
    programs.assert_close(fed_avg(WEIGHTS, clients), want)
    programs.assert_close(fed_avg(WEIGHTS, tff_xla.Population(clients)), want)


@pytest.mark.parametrize("chunk_size", [pytest.param(1, marks=pytest.mark.slow), 16])
def test_hundreds_of_clients_without_data(chunk_size):
    clients = programs.make_clients([0] * 200 + [5] + [0] * 200 + [2])
    with ways.compiled(8, chunk_size):
        want = programs.numpy_fed_avg(WEIGHTS, clients)
        programs.assert_close(fed_avg(WEIGHTS, clients), want)
        for nothing in ([[]] * 300, [], tff_xla.Population([[]] * 300)):
            assert np.isnan(fed_avg(WEIGHTS, nothing)["w"]).all()


@functools.cache
def prepare(chunk_size):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("clients",))
    create = tff_xla.create_sync_local_xla_execution_context
    program = create(mesh=mesh, chunk_size=chunk_size).program(fed_avg)
    argument = WEIGHTS, programs.make_clients(range(1, 30))
    values, count = arguments.flatten_argument(
        argument, fed_avg.type_signature.parameter
    )
    with jax.enable_x64(True):
        env = dict(zip(program.plan.inputs, values, strict=True))
        return program.runner.prepare(env, count).program


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_is_one_program_with_collectives_after_the_loop(chunk_size):
    [program] = prepare(chunk_size).programs
    text = program.as_text()
    assert "callback" not in text
    inner, entry = text.split("\nENTRY")
    collective = (
        r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)"
    )
    assert re.search(collective, entry) and " while(" in text
    assert not re.search(collective, inner)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("chunk_size", [1, 2])
@pytest.mark.slow
def test_lowers_for_accelerators(platform, chunk_size):
    executable = prepare(chunk_size)
    shapes, tree = jax.tree.flatten(executable.operands.inputs)
    flat = jax.jit(lambda *x: executable.lowered(jax.tree.unflatten(tree, x)))
    with jax.enable_x64(True):
        exported = jax.export.export(flat, platforms=[platform])(*shapes)
    assert exported.platforms == (platform,)
    assert exported.nr_devices == 8
    assert "all_reduce" in exported.mlir_module()
    assert "callback" not in exported.mlir_module()


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.slow
def test_changing_cohorts_reuse_a_few_executables(devices):
    rng = np.random.default_rng(0)
    clients = programs.make_clients(rng.lognormal(2.5, 1, 400).astype(int))
    round_, model, live = programs.make_fed_avg(), WEIGHTS, []
    with ways.compiled(devices), ways.counting_compilations() as seen:
        for number in range(300):
            ids = rng.choice(400, rng.integers(20, 101), replace=False)
            model = jax.block_until_ready(round_(model, [clients[i] for i in ids]))
            if number in (100, 299):
                gc.collect()
                live.append(len(jax.live_arrays()))
    assert 1 <= len(seen) <= 10
    assert live[1] <= live[0]


def test_memory_does_not_grow_with_the_cohort():
    model = np.ones(2**16, np.float32)
    scale = tff_xla.computation(lambda w, x: jnp.sin(w * x))

    @fl.federated_computation(at_server(tff_xla.type_of(model)), at_clients(np.float32))
    def mean(w, x):
        return fl.federated_mean(
            fl.federated_map(scale, (fl.federated_broadcast(w), x))
        )

    def scratch(count):
        program = ways.create(2, 1).program(mean)
        argument = model, np.ones(count, np.float32)
        values, _ = arguments.flatten_argument(argument, mean.type_signature.parameter)
        env = dict(zip(program.plan.inputs, values, strict=True))
        with jax.enable_x64(True):
            [compiled] = program.runner.prepare(env, count).program.programs
        return compiled.memory_analysis().temp_size_in_bytes

    # Only the tables that say which client is where may grow.
    assert scratch(4000) - scratch(40) <= 4000 * 16 < model.nbytes
