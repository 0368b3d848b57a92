"""Code on clients of different sizes equals plain JAX on each client's own data."""

import functools
import operator

import federated_language as fl
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, at_clients

RNG = np.random.default_rng(0)
MATRIX = fl.TensorType(np.float32, [None, 3])
MATRICES = [RNG.normal(size=(n, 3)).astype(np.float32) for n in (4, 1, 2, 5, 3)]

FUNCTIONS = {
    "moments": lambda x: (x.mean(0), x.var(0), x.max(), jnp.argmin(x, 0)),
    "gram": lambda x: x @ x.T,
    "merged": lambda x: x.T.reshape(-1),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "gradient": jax.grad(
        lambda x: jnp.log(jnp.abs(x)).mean() * jax.nn.softmax(x, 0)[0, 0]
    ),
    "median": lambda x: jnp.median(x, 0),
    "reversed": lambda x: (x[::-1], x[-1], x[1:]),
    "len": lambda x: x.sum() / len(x),
    "if greater": lambda x: x.std() if x.shape[0] > 1 else jnp.float32(-1),
    "if equal": lambda x: x.sum() if x.shape[0] == 2 else x.max(),
    "if odd": lambda x: x.sum() if x.shape[0] % 2 else x.max(),
    "python loop": lambda x: sum(row[0] * i for i, row in enumerate(x)),
    "permutation": lambda x: jax.random.permutation(jax.random.key(1), x),
}


QUICK = "moments", "gram", "if odd"
NAMES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in FUNCTIONS
]


@functools.cache
def expected(name):
    """One compilation gives plain JAX's results for all the matrices."""
    return jax.jit(lambda xs: list(map(FUNCTIONS[name], xs)))(MATRICES)


@pytest.mark.parametrize("chunk_size", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_tensors(name, chunk_size):
    fn = FUNCTIONS[name]
    with ways.compiled(2, chunk_size):
        got = programs.on_each(fn, MATRIX)(MATRICES)
    programs.assert_close(got, expected(name))


@pytest.mark.parametrize("name", NAMES)
def test_batches(compiled, name):
    fn = FUNCTIONS[name]
    clients = [MATRICES[:3], [], MATRICES[3:]]
    got = programs.on_each(lambda xs: xs.map(fn), fl.SequenceType(MATRIX))(clients)
    programs.assert_close(got, [expected(name)[:3], [], expected(name)[3:]])


def test_empty_tensors(every_way):
    clients = [np.zeros((0, 3), np.float32), MATRICES[0], MATRICES[2]]

    def fn(x):
        return x.sum(0), x.mean(), x * 2, x.shape[0]

    got = programs.on_each(fn, MATRIX)(clients)
    programs.assert_close(got, [fn(jnp.asarray(x)) for x in clients])


def test_a_size_that_the_code_rejects_names_the_client(compiled):
    top = programs.on_each(lambda x: jax.lax.top_k(x, 2)[0][: len(x)], ROWS)
    programs.assert_close(
        top([[1, 3], [4, 2, 5]]), [np.array([3, 1]), np.array([5, 4])]
    )
    with pytest.raises(ValueError, match="client 1"):
        top([[1, 3], [4], [1, 2, 3]])


def test_too_many_sizes_for_ordinary_code_run_stepwise(compiled):
    mean = programs.on_each(lambda x: x.sum() / len(x), ROWS)
    with pytest.warns(tff_xla.FallbackWarning, match="lambda"):
        programs.assert_close(mean([np.arange(500), np.arange(3)]), [249.5, 1])


def test_two_arguments_share_a_size(every_way):
    dot = tff_xla.computation(lambda x, y: x @ y, ROWS, ROWS)
    square = programs.on_each(lambda x: x * x, ROWS)

    @fl.federated_computation(at_clients(ROWS), at_clients(ROWS))
    def dots(x, y):
        return fl.federated_map(dot, (x, y))

    xs = [RNG.normal(size=n).astype(np.float32) for n in (100, 3, 70)]
    population = tff_xla.Population([np.ones(300), *xs])
    want = [(x**3).sum() for x in xs]
    programs.assert_close(dots(xs, square(xs)), want)
    programs.assert_close(dots(square(xs), population[1:]), want)
    programs.assert_close(dots(population[[2]], square(xs[1:2])), want[1:2])


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(7, 4)(tokens)
        x += self.param("positions", nn.initializers.normal(), (16, 4))[: x.shape[1]]
        mask = nn.make_causal_mask(tokens)
        x = nn.MultiHeadDotProductAttention(2)(x, mask=mask)
        x = nn.BatchNorm(use_running_average=False)(x)
        return nn.Dense(7)(nn.RNN(nn.GRUCell(4))(x))


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [1, 2])
def test_attention_and_an_rnn_on_tokens_of_any_shape(chunk_size):
    variables = jax.jit(Tagger().init)(jax.random.key(0), np.zeros((1, 2), np.int32))
    shapes = [[(3, 5), (2, 9)], [(12, 4)]]
    clients = [[RNG.integers(7, size=s, dtype=np.int32) for s in own] for own in shapes]

    def loss(params, tokens):
        logits, _ = Tagger().apply(variables | {"params": params}, tokens, mutable=True)
        return -jnp.take_along_axis(
            nn.log_softmax(logits), tokens[..., None], -1
        ).mean()

    def step(params, tokens):
        return jax.tree.map(
            lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, tokens)
        )

    type_spec = fl.SequenceType(fl.TensorType(np.int32, [None, None]))
    train = programs.on_each(lambda xs: xs.reduce(variables["params"], step), type_spec)
    with ways.compiled(1, chunk_size):
        got = train(clients)
    for params, batches in zip(got, clients, strict=True):
        want = variables["params"]
        for tokens in batches:
            want = jax.jit(step)(want, tokens)
        programs.assert_close(params, want, atol=1e-4)


def test_sizes_in_tree_maps_and_beside_numpy_arrays(compiled):
    weights = np.array([1, 2, 3], np.float32)

    def scaled(x):
        [single] = jax.tree.map(operator.eq, x.shape, (1,))
        return x.sum() * (weights / x.shape[0]) + single

    got = programs.on_each(scaled, programs.ROWS)([np.ones(n) for n in (1, 3, 100)])
    programs.assert_close(got, [weights + 1, weights, weights])


def test_an_index_past_a_dynamic_slice_is_clamped_to_it(every_way):
    def last(x):
        return jax.lax.dynamic_slice(x, [x.argmin()], [2])[x.argmax() + 2]

    assert programs.on_each(last, ROWS)([[1, 2], [1, 3, 5, 7, 4], [2, 8, 6]]) == [
        2,
        3,
        8,
    ]


def test_more_batches_of_the_same_rows_need_no_new_program(compiled):
    run = programs.on_each(
        lambda xs: xs.reduce(0.0, lambda t, x: t + x.sum()), fl.SequenceType(ROWS)
    )
    long = [np.ones(n, np.float32) for n in (8, 8, 3)]
    run([long, *[[]] * 7])
    short = [np.ones(n, np.float32) for n in (1, 2, 1)]
    with ways.counting_compilations() as compilations:
        got = run([[long[0][:7], *short[:2]], *[short] * 7])
    assert list(got) == [10, *[4] * 7] and not compilations
