"""Layers that the user froze, and Equinox's models."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from tests import ways
from tff_xla import learning

ROWS = np.arange(1, 7, dtype=np.float32)[:, None]


def one_round(model, clients=(ROWS,), batch_size=8):
    process = learning.fed_avg(
        model, optax.sgd(0.0), batch_size=batch_size, shuffle=False
    )
    return process.next(process.initialize(), list(clients))


@pytest.mark.slow
def test_frozen_nnx_layers_stay_frozen_beside_others_that_train():
    rngs = nnx.Rngs(0)
    net = nnx.Dict(
        frozen=nnx.BatchNorm(1, use_running_average=True, rngs=rngs),
        live=nnx.BatchNorm(1, momentum=0.5, rngs=rngs),
        off=nnx.Sequential(nnx.Dropout(0.5, rngs=rngs)),
        undecided=nnx.Dropout(0.5, deterministic=None, rngs=rngs),
    )
    net.off.eval()

    def loss(net, x):
        ones = jnp.ones(1000)
        kept = {name: jnp.mean(net[name](ones) > 0) for name in ("off", "undecided")}
        return net.frozen(x) + net.live(x), kept

    state, metrics = one_round(learning.from_nnx(net, loss, ROWS))
    assert state.model_state["frozen"] == {"mean": 0, "var": 1}
    assert state.model_state["live"]["mean"] == 3.5 / 2
    assert metrics["off"] == pytest.approx(1) and 0.4 < metrics["undecided"] < 0.6


def test_a_module_wholly_in_evaluation_mode_gets_a_warning():
    net = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    net.eval()
    with pytest.warns(UserWarning, match="module.train"):
        learning.from_nnx(net, lambda net, x: net(x), ROWS)


@pytest.mark.slow
def test_frozen_linen_layers_stay_frozen():
    dropout = linen.Dropout(0.5, deterministic=True)
    net = linen.Sequential([linen.BatchNorm(use_running_average=True), dropout])
    variables = net.init(jax.random.key(0), ROWS)
    model = learning.from_linen(net, variables, lambda net, x: net(x), ROWS)
    state, metrics = one_round(model)
    chex.assert_trees_all_equal(
        state.model_state["batch_stats"], variables["batch_stats"]
    )
    assert metrics["loss"] == pytest.approx(3.5, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode, inference, chunk", [("ema", False, 1), ("batch", False, 2), ("ema", True, 1)]
)
def test_equinox_batch_norm(mode, inference, chunk):
    net, start = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode=mode)
    net = eqx.nn.inference_mode(net, inference)
    params, static = eqx.partition(net, eqx.is_inexact_array)

    def loss(params, x, state):
        net = eqx.combine(params, static)
        y, state = jax.vmap(net, (0, None), (0, None), axis_name="batch")(x, state)
        return jnp.mean((y - x) ** 2), {}, state

    first, _, middle = jax.jit(loss)(params, ROWS[:2], start)
    second, _, last = jax.jit(loss)(params, ROWS[2:3], middle)
    model = learning.Model(loss, params, ROWS, state=start)
    with ways.compiled(2, chunk):
        state, metrics = one_round(model, [ROWS[:3]] * 3, batch_size=2)
        measured = learning.Evaluation(model, batch_size=2)(state, [ROWS[:2]])
    np.testing.assert_allclose(metrics["loss"], (2 * first + second) / 3, rtol=1e-4)
    leaves = map(jax.tree.leaves, (state.model_state, last))
    for got, want in zip(*leaves, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4)
    np.testing.assert_allclose(
        measured["loss"], loss(params, ROWS[:2], last)[0], rtol=1e-4
    )


def test_equinox_state_set_to_constants_comes_back_from_a_checkpoint(tmp_path):
    first = jnp.zeros(1), jnp.array(0), jnp.array(True)
    index, start = eqx.nn.make_with_state(eqx.nn.StateIndex)(first)

    def loss(w, x, state):
        return x @ w, {}, state.set(index, (state.get(index)[0] + 7, 5, False))

    model = learning.Model(loss, np.zeros(1), ROWS, state=start)
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=8)
    learning.train(process, [ROWS], rounds=2, checkpoints=tmp_path, progress=False)
    _, state = learning.load_checkpoint(tmp_path, process.initialize())
    assert state.model_state.get(index) == (14, 5, False)
    assert start.get(index) == model.state.get(index) == (0, 0, True)


@pytest.mark.slow
def test_a_flag_in_the_state_is_that_of_most_examples():
    model = learning.Model(
        lambda w, x, state: (w, {}, jnp.array([True, False]) ^ (x.max() > 1)),
        0.0,
        ROWS,
        state=np.array([False, True]),
    )
    state, _ = one_round(model, [ROWS, ROWS[:1]])
    assert state.model_state.tolist() == [False, True]
