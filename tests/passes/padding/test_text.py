"""Models of texts whose lengths vary compile whole: a fallback fails these tests."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from tests import programs, ways
from tests.passes.padding import oracle
from tff_xla import learning

pytestmark = pytest.mark.usefixtures("compiled")

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(5, 5)).astype("f")
POSITIONS = RNG.normal(size=(100, 5)).astype("f")  # Fewer than the bound, 128.
TEXTS = fl.TensorType(np.int32, [None, None])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def texts(*shapes):
    return [RNG.integers(0, 5, shape).astype(np.int32) for shape in shapes]


def assert_as_eager(fn, member, clients):
    got = programs.on_each(fn, member)(clients)
    programs.assert_close(got, list(map(jax.jit(fn), clients)))


def next_token(table, t):
    return cross_entropy(table[t[:, :-1]], t[:, 1:]).mean()


def masked(table, t):
    real = t[:, 1:] != 0
    logits = jax.nn.log_softmax(table[t][:, :-1])
    picked = jnp.take_along_axis(logits, t[:, 1:, None], -1)[..., 0]
    return -(picked * real).sum() / jnp.maximum(real.sum(), 1)


def flattened(table, t):
    logits, labels = table[t[:, :-1]].reshape(-1, 5), t[:, 1:].reshape(-1)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 5)).sum() / len(t)


def attention(table, t):
    n = t.shape[1] - 1
    x = table[t[:, :-1]] + jnp.asarray(POSITIONS)[:n]
    scores = jnp.einsum("bqd,bkd->bqk", x, x) / n**0.5 if n else jnp.zeros((1, 0, 0))
    scores = jnp.where(jnp.tril(jnp.ones((n, n), bool)), scores, -1e9)
    return cross_entropy(jax.nn.softmax(scores) @ x, t[:, 1:]).sum()


def recurrent(table, t):
    def step(state, token):
        return (jnp.tanh(state @ table / 8 + table[token]),) * 2

    _, logits = jax.lax.scan(step, jnp.zeros((t.shape[0], 5)), t[:, :-1].T)
    return cross_entropy(logits, t[:, 1:].T).sum()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [next_token, masked, flattened, attention, recurrent])
def test_losses_and_gradients(loss):
    def fn(t):
        return jax.value_and_grad(loss)(jnp.asarray(TABLE), t)

    assert_as_eager(fn, TEXTS, texts((2, 100), (1, 2), (2, 1)))


@pytest.mark.parametrize("chunk_size", oracle.marking([1, 2], {1}))
def test_empty_texts_and_texts_of_one_token(chunk_size):
    def fn(t):
        return cross_entropy(jnp.asarray(TABLE)[t[:-1]], t[1:]).sum(), t[1:]

    with ways.compiled(1, chunk_size):
        assert_as_eager(fn, fl.TensorType(np.int32, [None]), texts(0, 1, 70, 2))


@pytest.mark.slow
def test_gradient_of_cross_entropy_divided_by_len():
    def loss(table, y):
        return cross_entropy(table[y], y).sum() / len(y)

    member = fl.TensorType(np.int32, [None])
    assert_as_eager(lambda y: jax.grad(loss)(TABLE, y), member, texts(1, 3))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, t):
        x = nn.Embed(5, 4)(t) + nn.Embed(100, 4)(jnp.arange(t.shape[1]))
        mask = nn.combine_masks(nn.make_causal_mask(t), nn.make_attention_mask(t, t))
        attended = nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=mask)
        return nn.Dense(5)(x + attended)


@pytest.mark.slow
def test_a_transformer_trains():
    net, batches = Transformer(), texts((2, 90), (1, 7))
    params = jax.jit(net.init)(jax.random.key(0), batches[1])

    def loss(params, t):
        return cross_entropy(net.apply(params, t[:, :-1]), t[:, 1:]).mean()

    model = learning.Model(loss, params, TEXTS)
    process = learning.fed_avg(model, optax.sgd(0.1), batch_size=None, shuffle=False)
    state, _ = process.next(process.initialize(), [batches])
    for batch in batches:
        step = jax.jit(jax.grad(loss))(params, batch)
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, step)
    programs.assert_close(state.params, params)
