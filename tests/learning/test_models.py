"""Models with state, keys and frozen weights, plain and from Flax."""

import chex
import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import tff_xla
from tests import ways
from tests.learning import regression
from tests.learning.regression import DATA, batches
from tff_xla import learning

COHORT = ["ann", "bob", "cat"]


def squared_error(prediction, batch):
    return jnp.mean((prediction[:, 0] - batch[1]) ** 2)


def one_round(model):
    process = learning.fed_avg(model, optax.sgd(0.1), batch_size=4, shuffle=False)
    return process.next(process.initialize(), regression.population()[COHORT])[0]


def assert_is_the_mean(got, trained):
    mean = jax.tree.map(lambda ann, bob: 0.7 * ann + 0.3 * bob, *trained)
    chex.assert_trees_all_close(got, mean, atol=1e-5)


class Linen(linen.Module):
    dropout: float = 0

    @linen.compact
    def __call__(self, x, training):
        x = linen.BatchNorm(not training, momentum=0.5)(linen.Dense(4, name="base")(x))
        return linen.Dense(1)(linen.Dropout(self.dropout)(jnp.tanh(x), not training))


def linen_loss(net, batch, training):
    return squared_error(net(batch[0], training), batch)


@pytest.mark.slow
def test_linen_with_batch_norm_and_a_frozen_layer():
    net = Linen()
    variables = jax.jit(lambda: net.init(jax.random.key(0), np.ones((2, 3)), True))()
    model = learning.from_linen(
        net, variables, linen_loss, DATA["ann"], trainable=lambda p: p[0] != "base"
    )
    base = {"base": variables["params"].pop("base")}

    @jax.jit
    def step(own, batch):
        def loss(params):
            out, new = net.apply(
                own | {"params": params | base}, batch[0], True, mutable="batch_stats"
            )
            return squared_error(out, batch), new

        grads, new = jax.grad(loss, has_aux=True)(own["params"])
        return new | {
            "params": jax.tree.map(lambda w, g: w - g / 10, own["params"], grads)
        }

    trained = [variables, variables]
    for i in range(2):
        for batch in batches(COHORT[i]):
            trained[i] = step(trained[i], batch)
    state = one_round(model)
    assert_is_the_mean({"params": state.params, **state.model_state}, trained)
    whole = {"params": state.params | base, **state.model_state}
    want = squared_error(net.apply(whole, DATA["dan"][0], False), DATA["dan"])
    got = learning.Evaluation(model)(state, regression.population()[["dan"]])
    regression.assert_close(got["loss"], want)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.LoRALinear(3, 4, lora_rank=2, rngs=rngs)])
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.calls = nnx.Variable(jnp.int32(0))
        self.mask = nnx.Variable(jnp.array([0, -jnp.inf]))

    def __call__(self, x):
        self.calls[...] += 10
        self.sown = nnx.Intermediate(x.sum())
        return self.norm(self.layers[0](x))


@pytest.mark.slow
def test_nnx_with_lora_batch_norm_and_a_counter():
    net = nnx.jit(lambda: Nnx(nnx.Rngs(0)))()
    loss = lambda net, batch: squared_error(net(batch[0]), batch)  # noqa: E731
    trainable = nnx.Any(nnx.LoRAParam, nnx.PathContains("mean"))  # Not a parameter.
    state = one_round(learning.from_nnx(net, loss, DATA["ann"], trainable=trainable))
    assert net.calls[...] == 0
    kept = nnx.Any(nnx.LoRAParam, nnx.BatchStat)

    @nnx.jit
    def step(own, batch):
        grads = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(own, batch)
        params = nnx.state(own, nnx.LoRAParam)
        nnx.update(own, jax.tree.map(lambda w, g: w - g / 10, params, grads))
        nnx.pop(own, nnx.Intermediate)

    trained = [nnx.clone(net), nnx.clone(net)]
    for own, client in zip(trained, COHORT, strict=False):
        for batch in batches(client):
            step(own, batch)
    nnx.update(net, state.params, state.model_state)
    assert_is_the_mean(nnx.state(net, kept), [nnx.state(t, kept) for t in trained])
    assert net.calls[...] == 17
    assert len(jax.tree.leaves(state.params)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_dropout_is_on_and_fresh_in_training_and_off_in_evaluation(api):
    class Dropped(linen.Module):
        @linen.compact
        def __call__(self, x, training):
            w = self.param("w", lambda _: jnp.zeros(2000))
            return linen.Dropout(0.5)(x[:, :1] * 0 + w + 1, not training)

    class Dropping(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.zeros(2000))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    ones = np.ones((2, 1))
    if api == "linen":
        variables = {"params": {"w": np.zeros(2000)}}
        loss = lambda net, x, training: net(x, training).sum(1)  # noqa: E731
        model = learning.from_linen(Dropped(), variables, loss, ones)
    else:
        loss = lambda net, x: net.dropout(x * 0 + net.w[...] + 1).sum(1)  # noqa: E731
        model = learning.from_nnx(Dropping(), loss, ones)
    process = learning.fed_avg(model, optax.sgd(1.0), batch_size=1, shuffle=False)
    state, _ = process.next(process.initialize(), [ones, ones])
    # Two clients took two steps each, so a weight counts four fair coins.
    shares = np.bincount(-np.asarray(state.params["w"], int)) / 2000
    np.testing.assert_allclose(shares, np.array([1, 4, 6, 4, 1]) / 16, atol=0.04)
    measured = learning.Evaluation(model)(process.initialize(), [ones])
    assert measured["loss"] == 2000


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["dropout", "noise"])
def test_a_stream_that_a_linen_scan_splits_differs_in_each_step(stream):
    class Cell(linen.Module):
        @linen.compact
        def __call__(self, carry, _):
            dropout = linen.Dropout(0.5, deterministic=False, rng_collection=stream)
            return carry, dropout(jnp.ones(2000))

    def loss(net, batch):
        _, (first, second) = net(0, None)
        return 0.0, {"differ": jnp.mean(first != second)}

    splits = {"params": False, stream: True}
    net = linen.scan(Cell, variable_broadcast="params", split_rngs=splits, length=2)()
    named = {"rngs": ["noise"]} if stream == "noise" else {}
    model = learning.from_linen(net, {"params": {"w": 0.0}}, loss, [1.0], **named)
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1)
    assert 0.45 < process.next(process.initialize(), [[1]])[1]["differ"] < 0.55


def test_linen_with_partitioned_weights_and_sown_values():
    class Sowing(linen.Module):
        @linen.compact
        def __call__(self, x):
            ones = linen.with_partitioning(linen.initializers.ones, ("model",))
            y = x * self.param("w", ones, (1,))
            self.sow("losses", "y", y)
            self.sow("intermediates", "square", y**2)
            pair = self.variable("counts", "pair", lambda: (0.0, 0.0))
            pair.value = pair.value[0] + 1, pair.value[1]

    def loss(net, x):
        net(x)
        [y] = net.variables["losses"]["y"]
        return y + net.variables["intermediates"]["square"][0]

    variables = Sowing().init(jax.random.key(0), np.zeros(5, np.float32))
    model = learning.from_linen(Sowing(), variables, loss, [1.0])
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=2)
    state, _ = process.next(process.initialize(), [[1, 2, 3]])
    regression.assert_close(state.params["w"].value, [1 - (3 + 10 + 21) / 3])
    assert state.model_state["counts"]["pair"] == (3, 0)


def test_an_nnx_filter_trains_other_variables_by_type_and_not_by_path():
    class Learned(nnx.Variable):
        pass

    net = nnx.Dict(w=nnx.Param(0.0), table=nnx.Variable(0.0), own=Learned(0.0))
    for trainable, want in (nnx.Not(nnx.PathContains("b")), "w"), (Learned, "own"):
        model = learning.from_nnx(net, lambda net, x: x, [1.0], trainable=trainable)
        assert list(model.params) == [want] and "table" in model.state


@pytest.mark.slow
def test_complex_weights_descend_and_are_clipped_by_their_modulus():
    model = learning.Model(lambda w, x: abs(w - (3 + 4j)) ** 2, 0j, [1.0])
    clip = learning.clip(1.0)
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1, aggregator=clip)
    state, _ = process.next(process.initialize(), [[1]])
    np.testing.assert_allclose(state.params, 0.6 + 0.8j, rtol=1e-5)


@pytest.mark.parametrize(
    "optimizers", [[optax.sgd], [0.1], [lambda: 0.1], [optax.sgd(1), optax.adam]]
)
def test_what_is_not_an_optimizer_is_refused(optimizers):
    with pytest.raises(TypeError, match="_optimizer` must be an optimizer"):
        learning.fed_avg(regression.model(), *optimizers, batch_size=1)


def test_columns_in_a_list_are_refused():
    with pytest.raises(ValueError, match="in a tuple or a dict"):
        learning.Model(regression.loss, regression.START, list(DATA["ann"]))


@pytest.mark.slow
def test_a_key_depends_on_the_seed_the_round_and_the_id_alone():
    model = learning.Model(lambda w, x, key: jax.random.uniform(key), 0.0, DATA["ann"])
    evaluation = learning.Evaluation(model)
    first = learning.State(*[np.int32(0), 0, 0.0], *[None] * 5)

    def draws(ids, state=first):
        cohort = regression.population()[ids]
        return evaluation.per_client(state, cohort)["loss"].to_dict()

    want = draws(["ann", 5, "dan"])
    with ways.compiled(1, 3):
        assert draws(["dan", "ann"]).items() < want.items()
    others = [draws(want, first._replace(**{name: 1})) for name in ("round", "seed")]
    assert len({x for found in (want, *others) for x in found.values()}) == 9


def test_ids_give_the_same_bits_in_any_process_and_as_any_integer():
    process = learning.fed_sgd(regression.model(), optax.sgd(1), batch_size=1)
    cohort = {"ann": [], np.int64(5): [], "5": [], (np.str_("a"), 1.0): []}
    tags = process.arguments(process.initialize(), cohort)[-1]["tag"]
    # From `printf "'ann'" | b2sum -l 64`, and so on.
    assert [tag.tobytes().hex() for tag in tags] == [
        "232094566916e71b",
        "8b54089fee8d99a0",
        "2895e307b41548b1",
        "9a7f386fd1afb2ac",
    ]


@pytest.mark.slow
def test_each_epoch_has_every_example_once_in_a_new_order():
    def loss(w, x, state):
        step, seen = state
        return w, {}, (step + 1, seen.at[step].set(x[0]))

    model = learning.Model(loss, 0.0, [1.0], state=(0, np.zeros(24)))
    process = learning.fed_avg(model, optax.sgd(1), batch_size=1, epochs=3)
    orders = []
    for state in process.initialize(), process.initialize()._replace(round=1):
        seen = process.next(state, [np.arange(8)])[0].model_state[1]
        orders += seen.reshape(3, 8).tolist()
    assert all(sorted(order) == list(range(8)) for order in orders)
    assert len(set(map(tuple, orders))) == 6


@pytest.mark.slow
def test_frozen_weights_are_an_argument_that_is_placed_once():
    def loss(w, batch, frozen):
        x = (batch[0].astype(jnp.bfloat16) @ frozen).astype(float)
        return regression.loss(w, (x, batch[1]))

    frozen = np.eye(3, dtype=jnp.bfloat16)
    model = learning.Model(loss, regression.START, DATA["ann"], frozen=frozen)
    process = learning.fed_sgd(model, optax.sgd(0.1), batch_size=4)
    state, cohort = process.initialize(), regression.population()
    assert "bfloat16" not in str(process.round.type_signature.result)
    (_, placed, *rest), (_, again, *_) = (
        process.arguments(state, cohort) for _ in "12"
    )
    assert placed is again and placed.devices() == set(ways.mesh(2).devices)
    new, *_ = process.round(state, np.zeros((3, 3)), *rest)
    np.testing.assert_array_equal(new.params, regression.START)


@pytest.mark.slow
def test_a_client_that_diverges_spoils_neither_state_nor_variates_in_bfloat16():
    def loss(w, x, state):
        return w * x, {}, x.mean()

    model = learning.Model(loss, jnp.bfloat16(0), [1.0], state=0.0)
    process = learning.scaffold(
        model,
        optax.sgd(1.0, momentum=0.9),
        population_size=2,
        batch_size=1,
        shuffle=False,
        aggregator=learning.zero_non_finite(),
    )
    with pytest.warns(RuntimeWarning, match="client .bad."):
        state, _ = process.next(process.initialize(), {"good": [3], "bad": [np.nan]})
    assert (state.params, state.model_state, state.shared) == (-3, 3, 1.5)
    assert state.params.dtype == jnp.bfloat16
    assert state.clients[["good", "bad"]] == [3, 0]


@pytest.mark.slow
def test_batches_may_vary_in_a_second_axis():
    tokens = {"tokens": fl.TensorType(np.int32, [None, None])}
    model = learning.Model(lambda w, b: w[b["tokens"]], np.zeros(3), tokens)
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=None)
    clients = tff_xla.Population([[{"tokens": [[0, 0, 1]]}, {"tokens": [[2], [2]]}]])
    state, _ = process.next(process.initialize(), clients)
    regression.assert_close(state.params, [-2 / 9, -1 / 9, -2 / 3])


@pytest.mark.parametrize(
    "loss, settings, message",
    [
        (lambda w, x: w, {"state": 0}, "its loss must take it"),
        (lambda w, x, state: (w, state), {"state": 0}, "loss, metrics, state"),
        (lambda w, x: (w, w), {}, "a dict of metrics"),
        (lambda w, x: (w, {"loss": w}), {}, "built in"),
    ],
)
def test_a_loss_of_the_wrong_form_is_told_so(loss, settings, message):
    with pytest.raises(
        ValueError if message == "built in" else TypeError, match=message
    ):
        learning.Evaluation(learning.Model(loss, 0.0, [1.0], **settings))


@pytest.mark.slow
def test_each_part_of_a_complex_weight_gets_all_the_noise():
    model = learning.Model(lambda w, x: x, np.zeros(4000, complex), [1.0])
    private = learning.private_mean(1.0, 1.0, 1)
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1, aggregator=private)
    noise = np.asarray(process.next(process.initialize(), [[1]])[0].params)
    np.testing.assert_allclose([noise.real.std(), noise.imag.std()], 1, atol=0.05)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Others have own memories.")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_cpu_devices_share_one_copy_of_the_frozen_weights(dtype):
    base = jnp.ones(2**16, dtype)
    model = learning.Model(lambda w, x, frozen: w * x, 0.0, [0.0], frozen=base)
    shards = (
        learning.Evaluation(model)
        .arguments(model, [[1.0]])[0]
        .frozen.addressable_shards
    )
    assert len(shards) > 1
    assert {x.data.unsafe_buffer_pointer() for x in shards} == {
        base.unsafe_buffer_pointer()
    }
