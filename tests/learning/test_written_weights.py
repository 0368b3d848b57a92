"""NNX layers that write a parameter, against a plain Flax loop."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tff_xla import learning

RNG = np.random.default_rng(0)
X, Y = (RNG.normal(size=(10, n)).astype("f") for n in (3, 4))


def linear():
    return nnx.Linear(3, 4, rngs=nnx.Rngs(0))


def spectral():
    return nnx.SpectralNorm(linear(), rngs=nnx.Rngs(1))


def weight_norm():
    return nnx.WeightNorm(linear(), rngs=nnx.Rngs(1))


class Centred(nnx.Module):
    def __init__(self):
        self.centre, self.head = nnx.Param(jnp.zeros(3)), linear()

    def __call__(self, x):
        self.centre[...] = (self.centre[...] + x.mean(0)) / 2
        return self.head(x - self.centre[...])


class Clipped(nnx.Module):
    def __init__(self):
        self.head = linear()

    def __call__(self, x):
        self.head.kernel[...] = jnp.clip(self.head.kernel[...], -0.3, 0.3)
        return self.head(x)


class Doubled(nnx.Param):
    def get_value(self, **options):
        return 2 * super().get_value(**options)


def doubled():
    net = linear()
    net.kernel = Doubled(net.kernel[...])
    return net


def loss(net, batch):
    return ((net(batch[0]) - batch[1]) ** 2).mean()


def assert_trains_as_in_flax(make, algorithm, size, wrt=nnx.Param, rounds=1):
    net, expected = make(), make()
    process = algorithm(learning.from_nnx(net, loss, (X, Y), trainable=wrt))
    clients = learning.population((X, Y), [0] * 10)
    state, _ = learning.train(process, clients, rounds=rounds, progress=False)
    nnx.update(net, state.params, state.model_state)
    optimizer = nnx.Optimizer(expected, optax.sgd(0.5), wrt=wrt)
    gradient = nnx.grad(loss, argnums=nnx.DiffState(0, wrt))
    for i in [*range(0, 10, size)] * rounds:
        batch = X[i : i + size], Y[i : i + size]
        optimizer.update(expected, gradient(expected, batch))
    chex.assert_trees_all_close(nnx.state(net), nnx.state(expected), atol=1e-5)


def fed_avg(model, optimizer=optax.sgd(0.5)):  # noqa: B008
    return learning.fed_avg(model, optimizer, batch_size=4, shuffle=False)


@pytest.mark.slow
@pytest.mark.parametrize("make", [spectral, weight_norm, Centred])
def test_a_written_parameter_trains_as_in_flax(make):
    assert_trains_as_in_flax(make, fed_avg, 4)


@pytest.mark.slow
def test_a_written_parameter_that_is_not_trained_is_kept():
    head = nnx.All(nnx.Param, nnx.PathContains("head"))
    assert_trains_as_in_flax(Centred, fed_avg, 4, head, rounds=2)


@pytest.mark.slow
def test_dpsgd_keeps_what_is_written_unless_it_comes_from_the_data():
    dpsgd = optax.contrib.dpsgd(0.5, 1e6, 0.0, 0)
    assert_trains_as_in_flax(Clipped, lambda model: fed_avg(model, dpsgd), 4)
    with pytest.raises(ValueError, match="values from the batch"):
        fed_avg(learning.from_nnx(Centred(), loss, (X, Y)), dpsgd)


@pytest.mark.slow
def test_fed_sgd_steps_from_the_written_weights():
    def fed_sgd(model):
        return learning.fed_sgd(model, optax.sgd(0.5), batch_size=10)

    assert_trains_as_in_flax(spectral, fed_sgd, 10, rounds=3)
    with pytest.raises(ValueError, match="which `fed_sgd` cannot keep"):
        fed_sgd(learning.from_nnx(Centred(), loss, (X, Y)))


def test_a_parameter_that_is_read_as_another_value_trains_as_in_flax():
    assert_trains_as_in_flax(doubled, fed_avg, 4)


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
@pytest.mark.parametrize("pops", [False, True])
def test_what_was_sown_before_the_model_was_made_is_not_in_the_loss(pops):
    def sown_loss(net, x):
        net.sow(nnx.Intermediate, "outputs", net(x))
        sown = (nnx.pop if pops else nnx.state)(net, nnx.Intermediate)
        return sum(jax.tree.leaves(sown)) ** 2

    net = linear()
    net.sow(nnx.Intermediate, "outputs", jnp.full(4, 100.0))
    model = learning.from_nnx(net, sown_loss, X)
    process = learning.fed_sgd(model, optax.sgd(0.1), batch_size=10)
    _, measured = process.next(process.initialize(), [X])
    assert measured["loss"] == pytest.approx(float(jnp.mean(net(X) ** 2)), 1e-5)


def test_layers_under_a_transformation_stay_frozen():
    @nnx.vmap(out_axes=1)
    def stack(key):
        return nnx.Linear(3, 3, rngs=nnx.Rngs(key))

    @nnx.scan(in_axes=(1, nnx.Carry), out_axes=nnx.Carry)
    @nnx.remat
    @nnx.jit
    def through(layer, x):
        return layer(x)

    net = nnx.Dict(body=stack(jax.random.split(jax.random.key(0))), head=linear())
    model = learning.from_nnx(
        net,
        lambda net, x: net.head(through(net.body, x)),
        X,
        trainable=nnx.PathContains("head"),
    )
    learning.fed_sgd(model, optax.sgd(1), batch_size=2)  # It can be trained.
    assert list(model.frozen) == ["body"] and not model.state
