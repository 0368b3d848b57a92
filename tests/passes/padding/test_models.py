"""Ordinary models compile by the rules alone, with exact gradients."""

import jax
import jax.numpy as jnp
import pytest

from tests.passes.padding import oracle
from tests.passes.padding.oracle import B, T, floats, ints
from tff_xla._src.base import jaxprs
from tff_xla._src.passes import padding

chex = pytest.importorskip("chex")
nn = pytest.importorskip("flax.linen")
optax = pytest.importorskip("optax")


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        chex.assert_shape(x, (None, 6, 6, 1))
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3), 2)(x))
        x = nn.max_pool(nn.relu(x), (2, 2))
        x = nn.avg_pool(nn.GroupNorm(2)(nn.ConvTranspose(4, (2, 2))(x)), (2, 2))
        x = nn.Dropout(0.3, deterministic=False)(x.reshape(x.shape[0], -1))
        return nn.Dense(3)(x)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        positions = self.param("positions", nn.initializers.normal(), (16, 4))
        x = nn.Embed(3, 4)(tokens) + positions[: tokens.shape[1]]
        attend = nn.MultiHeadDotProductAttention(2, dropout_rate=0.2)
        x += attend(x, mask=nn.make_causal_mask(tokens), deterministic=False)
        x += jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[:, :, 0]
        x = nn.Dropout(0.3, deterministic=False)(nn.gelu(nn.LayerNorm()(x)))
        return nn.Dense(3)(x.reshape(-1, 4)).reshape(*tokens.shape, 3)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(2)), nn.RNN(nn.GRUCell(2)))
        return nn.Dense(3)(both(nn.Embed(3, 4)(tokens))[:, -1])


@pytest.mark.parametrize(
    "model, specs",
    [
        (Cnn(), (floats(B, 6, 6, 1), ints(B))),
        pytest.param(Transformer(), (ints(B, T), ints(B, T)), marks=pytest.mark.slow),
        pytest.param(Recurrent(), (ints(B, T), ints(B)), marks=pytest.mark.slow),
    ],
    ids=["cnn", "transformer", "recurrent"],
)
def test_training_step(model, specs):
    key = jax.random.key(0)
    [example, _], _ = oracle.sample(specs, {B: 2, T: 2})
    shapes, tree = jax.tree.flatten(jax.eval_shape(model.init, key, example))
    values, _ = oracle.sample([(x.shape, x.dtype) for x in shapes], {})
    variables = jax.tree.unflatten(tree, [jnp.asarray(x / 2) for x in values])

    def loss(variables, x, y):
        logits, state = model.apply(variables, x, rngs=key, mutable="batch_stats")
        chex.assert_equal_shape_prefix([logits, y], y.ndim)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        losses += optax.huber_loss(logits, jax.nn.one_hot(y, 3)).sum(-1)
        return losses.mean(), state

    def step(x, y):
        return jax.value_and_grad(loss, has_aux=True)(variables, x, y)

    oracle.check(step, *specs, quick=True, tolerance=2e-4)


def test_logistic_regression_masks_only_what_it_sums():
    def loss(w, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean()

    _, args = oracle.sample([floats(8, 3), floats(B, 8), ints(B)], {B: 2})
    plain = jax.make_jaxpr(jax.grad(loss))(args[0], args[1].data, args[2].data)
    padded = jax.make_jaxpr(lambda *a: padding.call(jax.grad(loss), *a))(*args)

    def count(jaxpr, name):
        return sum(eqn.primitive.name == name for eqn in jaxprs.walk(jaxpr))

    # The loss's mean, the labels' indices, and the sides of the weights' gradient.
    assert count(padded, "select_n") <= count(plain, "select_n") + 4
    for name in ("cond", "gather", "pad", "while"):
        assert count(padded, name) == count(plain, name)
