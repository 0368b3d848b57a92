"""Meshes with more axes than the clients', and programs that end at collectives."""

import dataclasses
import functools

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import tff_xla
from tests import programs, ways
from tests.conformance import replay
from tests.programs import at_clients, at_server
from tff_xla._src.runtime.contexts.sync_context import SyncContext


def make_round(weights, constrain):
    model_type, data_type = tff_xla.type_of(weights), fl.SequenceType(programs.BATCH)

    def loss(w, x, y):
        return jnp.mean((jnp.tanh(x @ constrain(w)).mean(1) - y) ** 2)

    @tff_xla.computation(model_type, data_type)
    def train(w, batches):
        return batches.reduce(
            w, lambda w, batch: constrain(w - jax.grad(loss)(w, *batch))
        )

    @fl.federated_computation(at_server(model_type), at_clients(data_type))
    def round_(w, data):
        trained = fl.federated_map(train, (fl.federated_broadcast(w), data))
        return fl.federated_mean(trained), trained

    return round_


WEIGHTS = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
CLIENTS = programs.make_clients([9, 0, 4, 1, 14])


@functools.cache
def two_rounds_on_one_device():
    with ways.compiled(1):
        plain = make_round(WEIGHTS, lambda w: w)
        return plain(plain(WEIGHTS, CLIENTS)[0], CLIENTS)


@pytest.mark.parametrize("chunk_size", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize(
    "axes",
    [
        {"clients": 2, "model": 4},
        pytest.param({"model": 2, "clients": 4}, marks=pytest.mark.slow),
        pytest.param({"clients": 1, "model": 8}, marks=pytest.mark.slow),
    ],
)
def test_a_sharded_model_equals_one_device(axes, chunk_size):
    mesh = jax.sharding.Mesh(
        np.reshape(jax.devices("cpu"), list(axes.values())), tuple(axes)
    )
    sharding = jax.NamedSharding(mesh, P(None, "model"))
    round_ = make_round(
        WEIGHTS, lambda w: jax.lax.with_sharding_constraint(w, sharding)
    )
    context = tff_xla.create_sync_local_xla_execution_context(
        mesh=mesh, chunk_size=chunk_size
    )
    with fl.framework.get_context_stack().install(context):
        first, _ = round_(jax.device_put(WEIGHTS, sharding), CLIENTS)
        got = round_(first, tff_xla.Population(CLIENTS))
    programs.assert_close(got, two_rounds_on_one_device())
    assert got[0].sharding.is_equivalent_to(sharding, 2)


def test_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2, 4), ("clients", "model"), devices=jax.devices("cpu"))
    context = tff_xla.create_sync_local_xla_execution_context(mesh=mesh)
    x = jax.device_put(np.ones(8, np.float32), jax.NamedSharding(mesh, P("model")))
    with fl.framework.get_context_stack().install(context):
        assert (tff_xla.computation(lambda x: 2 * x)(x) + x).sum() == 24
        total = fl.federated_computation(
            lambda x: fl.federated_sum(x), at_clients(np.int32)
        )
        with jax.set_mesh(mesh):
            assert total([1, 2, 3]) == 6
            with ways.compiled():
                assert int(total([1, 2, 3])) == 6


@pytest.mark.parametrize(
    "name",
    [
        "core/mean_then_variance",
        pytest.param("core/share_of_total", marks=pytest.mark.slow),
        "core/aggregate_with_lambdas",
        pytest.param("intrinsics/broadcast_sequence", marks=pytest.mark.slow),
        pytest.param("intrinsics/secure_sum_max_input", marks=pytest.mark.slow),
        pytest.param("learning/fed_avg_robust_binary_next", marks=pytest.mark.slow),
    ],
)
def test_a_program_in_phases_gives_the_same_answer(name):
    devices = dataclasses.replace(ways.create(4).devices, split_at_collectives=True)
    replay.replay(name, lambda count: SyncContext(count, devices))
