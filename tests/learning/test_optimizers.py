"""Optimizers that draw random numbers, or take each example's gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import ways
from tests.learning import regression
from tff_xla import learning

ROWS = np.ones((2, 1), np.float32)


def flat():
    return learning.Model(lambda w, x: 0 * w.sum(), np.zeros(2000), ROWS)


def noise(first, split):
    def update(grads, state, params):
        state, key = split(state)
        return jax.random.normal(key, grads.shape), state

    return optax.GradientTransformation(lambda _: first(), update)


NOISY = {
    "noisy_sgd": optax.noisy_sgd(1.0, eta=1.0, gamma=0.0, key=0),
    "nested": lambda _: optax.MultiSteps(optax.add_noise(1.0, 0.0, key=0), 1),
    "dpsgd": optax.contrib.dpsgd(1.0, 1.0, 2.0, 0),
    "raw key": noise(lambda: jax.random.PRNGKey(0), jax.random.split),
    "many keys": noise(
        lambda: jax.random.split(jax.random.key(0)), lambda keys: (keys, keys[1])
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", NOISY)
def test_noise_is_new_for_each_client_round_and_seed(name):
    process = learning.fed_avg(flat(), NOISY[name], batch_size=2, shuffle=False)
    start = process.initialize()
    starts = start, start._replace(round=start.round + 1), process.initialize(1)
    with ways.compiled(2, 4):
        steps = [process.next(state, [ROWS] * 16)[0].params for state in starts]
    np.testing.assert_allclose(np.cov(steps) * 16, np.eye(3), atol=0.12)


def test_a_key_outside_the_state_gets_a_warning():
    fixed = noise(lambda: 0, lambda n: (n + 1, jax.random.key(n)))
    with pytest.warns(UserWarning, match="all clients get the same"):
        learning.fed_avg(flat(), fixed, batch_size=2)


@pytest.mark.slow
def test_integers_that_only_look_like_a_key_are_left_alone():
    counting = optax.GradientTransformation(
        lambda _: jnp.array([3, 4], jnp.uint32), lambda g, n, _: (g + n.sum(), n)
    )
    process = learning.fed_avg(flat(), counting, batch_size=2, shuffle=False)
    assert (process.next(process.initialize(), [ROWS])[0].params == 7).all()


@pytest.mark.slow
def test_the_servers_noise_is_new_in_each_round():
    process = learning.fed_sgd(flat(), NOISY["noisy_sgd"], batch_size=2)
    state, _ = learning.train(process, [ROWS], rounds=4, progress=False)
    assert np.std(state.params) == pytest.approx(2, rel=0.1)


@pytest.mark.slow
def test_dpsgd_clips_the_gradient_of_each_example():
    optimizer = optax.contrib.dpsgd(0.1, 1.0, 0.0, 0)
    process = learning.fed_avg(
        regression.model(), optimizer, batch_size=4, shuffle=False
    )
    state, metrics = process.next(
        process.initialize(), regression.population()[["ann"]]
    )
    w, errors = regression.START, []
    for x, y in regression.batches("ann"):
        errors += [*abs(x @ w - y)]
        grads = x * (x @ w - y)[:, None]
        norms = np.linalg.norm(grads, axis=1, keepdims=True)
        w = w - 0.1 * np.mean(grads / np.maximum(norms, 1), 0)
    regression.assert_close(state.params, w)
    regression.assert_close(metrics["error"], np.mean(errors))


def test_dpsgd_is_refused_at_the_server_and_with_state():
    with pytest.raises(ValueError, match="only their aggregate"):
        learning.fed_sgd(flat(), NOISY["dpsgd"], batch_size=2)
    model = learning.Model(lambda w, x, state: (w, {}, state), 0.0, ROWS, state=0.0)
    with pytest.raises(ValueError, match="can have no state"):
        learning.fed_avg(model, NOISY["dpsgd"], batch_size=2)
