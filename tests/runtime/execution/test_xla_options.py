"""Loops whose bounds differ by step or by client, in every way of running them.

XLA has miscompiled such loops under some options, so these guard `xla_options`.
"""

import functools

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tff_xla
from tests import ways
from tests.programs import ROWS, on_each


def test_an_inner_loop_runs_as_often_as_the_outer_counter(every_way):
    def doubled(x):
        return lax.fori_loop(
            0, 4, lambda i, x: lax.fori_loop(0, i, lambda _, x: 2 * x, x), x
        )

    assert on_each(doubled, np.int32)([1, 3]) == [64, 192]


def test_a_step_of_reduce_loops_as_often_as_its_counter(every_way):
    def weighted_sum(data):
        def step(state, x):
            n, total = state
            return n + 1, lax.fori_loop(0, n, lambda _, t: t + x, total)

        return data.reduce((jnp.int32(0), jnp.int32(0)), step)[1]

    run = on_each(weighted_sum, fl.SequenceType(np.int32))
    assert run([[1, 2, 3, 4, 5], [3, 1]]) == [40, 1]


@pytest.mark.slow
def test_a_loop_ends_for_each_exact_size(every_way):
    def steps(x):  # With another client's `len`, it would never end.
        return lax.while_loop(lambda t: t != x.sum(), lambda t: t + len(x), 0.0)

    sizes = [2, 3, 4, 3, 1]
    assert on_each(steps, ROWS)([np.ones(n) for n in sizes]) == sizes


@pytest.mark.slow
def test_rbg_keys_draw_as_they_do_alone(every_way):
    def draw(seed):
        return jax.random.bits(jax.random.key(seed, impl="rbg"))

    assert on_each(draw, np.int32)(range(5)) == [draw(seed) for seed in range(5)]


def halvings(x):
    """It never ends for 0."""
    return lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] >> 1, c[1] + 1), (x, 0))[
        1
    ]


def test_no_loop_runs_on_a_device_without_clients(monkeypatch):
    monkeypatch.setenv("TFF_XLA_FORCE_ACCELERATOR", "1")
    context = tff_xla.create_sync_local_xla_execution_context(mesh=ways.mesh(2))
    with fl.framework.get_context_stack().install(context):
        assert on_each(halvings, np.int32)([8]) == [3]


def test_no_loop_runs_for_an_empty_sequence(every_way):
    def total(x, data):
        return data.reduce(0, lambda t, y: t + y * halvings(x))

    run = on_each(total, fl.to_type((np.int32, fl.SequenceType(np.int32))))
    assert run([(8, [1, 2]), (0, [])]) == [9, 0]


def test_checkpoints_save_memory_as_in_plain_jax(compiled):
    block = jax.checkpoint(lambda x, w: x + jax.nn.gelu(x @ w[0]) @ w[1])
    layers = [
        (np.full((32, 256), i, "f"), np.full((256, 32), i, "f")) for i in range(8)
    ]
    x = np.ones((1024, 32), np.float32)

    def gradient(x):
        return jax.grad(lambda ws: (functools.reduce(block, ws, x) ** 2).mean())(layers)

    plain = jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes
    report = tff_xla.explain(on_each(gradient, tff_xla.type_of(x)), [x, x])
    assert report.memory < 2 * plain
