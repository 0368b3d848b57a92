"""Sequences inside local computations, against Python lists."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.passes.padding import oracle
from tests.programs import ROWS, at_clients

INTEGERS = fl.SequenceType(np.int32)
CLIENTS = [[1, 2, 3, 4, 5, 6, 7], [], [8], [9, 10, 11]]
BATCHES = [[np.array(b, np.float32) for b in own] for own in ([[1, 2], [3]], [], [[4]])]


@pytest.fixture(params=oracle.marking(ways.WAYS, {"chunks"}))
def every_way(request):
    with ways.WAYS[request.param]():
        yield


def batched(xs, size):
    return [np.array(xs[i : i + size]) for i in range(0, len(xs), size)]


@pytest.mark.parametrize(
    ("fn", "reference"),
    [
        (lambda s: s.length, len),
        (lambda s: s, list),
        (
            lambda s: s.map(lambda x: {"y": x * x}),
            lambda xs: [{"y": x * x} for x in xs],
        ),
        (lambda s: s.repeat(2).take(5), lambda xs: (xs * 2)[:5]),
        (lambda s: s.repeat(0), lambda xs: []),
        (lambda s: s.take(-1), list),
        (lambda s: s.take(s.length - 1), lambda xs: xs[:-1]),
        (lambda s: s.batch(3), lambda xs: batched(xs, 3)),
        (
            lambda s: s.repeat(2).batch(4).reduce(0, lambda t, x: t + x.mean()),
            lambda xs: sum(x.mean() for x in batched(xs * 2, 4)),
        ),
        (
            lambda s: s.repeat(s.length).reduce(0, jnp.add),
            lambda xs: sum(xs) * len(xs),
        ),
    ],
)
def test_methods(every_way, fn, reference):
    got = programs.on_each(fn, INTEGERS)(CLIENTS)
    programs.assert_close(got, list(map(reference, CLIENTS)))


def test_a_huge_repeat_stands_for_an_endless_one(every_way):
    def steps(s):
        endless = s.repeat(10**9)
        traced = s.repeat(s.length.astype(np.uint32) * np.uint32(500_000_000))
        batches = endless.map(jnp.negative).batch(2).map(jnp.sum).batch(2)
        return (
            endless.take(5),
            s.repeat(np.inf).take(2),
            traced.take(2),
            jax.jit(lambda n: endless.take(n).reduce(0, jnp.add))(3),
            batches.take(2),
            s.repeat(1.5),
            [endless.length, endless.batch(10).length],
        )

    def want(xs):
        many, length = xs * 8, min(len(xs) * 10**9, 2**31 - 1)
        sums = [-pair.sum() for pair in batched(many[:8], 2)]
        lengths = [length, -(-length // 10)]
        half = many[: len(xs) * 3 // 2]
        return (
            many[:5],
            many[:2],
            many[:2],
            sum(many[:3]),
            batched(sums, 2),
            half,
            lengths,
        )

    got = programs.on_each(steps, INTEGERS)(CLIENTS)
    for own, xs in zip(got, CLIENTS, strict=True):
        np.testing.assert_equal(jax.tree.map(np.asarray, own), want(xs))


@pytest.mark.slow
def test_shuffle_depends_on_the_key_and_the_length_alone():
    shuffle = programs.on_each(lambda s: s.shuffle(jax.random.key(5)), INTEGERS)
    with ways.stepwise():
        want = list(shuffle(CLIENTS))
    assert [sorted(xs) for xs in want] == CLIENTS != want
    for devices, chunk_size in [(1, 2), (8, 1)]:
        with ways.compiled(devices, chunk_size):
            assert shuffle([*CLIENTS, range(100)])[:-1] == want


@pytest.mark.slow
def test_shuffle_is_uniform(compiled):
    def order(seed, s):
        return s.shuffle(jax.random.key(seed)).reduce(0, lambda t, x: 10 * t + x)

    orders = programs.on_each(order, (np.int32, INTEGERS))
    got = orders([(seed, [1, 2, 3]) for seed in range(1200)])
    _, counts = np.unique(np.array(got), return_counts=True)
    assert len(counts) == 6 and (abs(counts - 200) < 50).all()


@pytest.mark.slow
def test_epochs_in_a_jax_loop():
    def epochs(s):
        def epoch(i, total):
            return s.shuffle(jax.random.key(i)).reduce(
                total, lambda t, x: t / 2 + x.mean()
            )

        return jax.lax.fori_loop(0, 3, epoch, jnp.float32(0))

    def also_growing(s):
        return epochs(s), s.reduce(jnp.zeros(0), lambda a, b: jnp.concatenate([a, b]))

    spec = fl.SequenceType(ROWS)
    with ways.stepwise():
        want = list(programs.on_each(epochs, spec)(BATCHES))
    with ways.compiled():
        programs.assert_close(programs.on_each(epochs, spec)(BATCHES), want)
        with pytest.warns(tff_xla.FallbackWarning, match="state of a loop"):
            got = programs.on_each(also_growing, spec)(BATCHES)
    programs.assert_close([x[0] for x in got], want)
    assert [x[1].tolist() for x in got] == [[1, 2, 3], [], [4]]


@pytest.mark.slow
def test_nested_loops_over_one_sequence(every_way):
    def pairs(s):
        return s.reduce(
            0.0, lambda t, x: s.reduce(t, lambda t, y: t + jnp.outer(x, y).mean())
        )

    got = programs.on_each(pairs, fl.SequenceType(ROWS))(BATCHES)
    programs.assert_close(got, [4.5**2, 0, 16])


@pytest.mark.parametrize(
    ("way", "derivative"),
    [
        ("loop", jax.grad),
        pytest.param("chunks", jax.jacfwd, marks=pytest.mark.slow),
        pytest.param("loop", jax.hessian, marks=pytest.mark.slow),
        pytest.param("chunks", jax.grad, marks=pytest.mark.slow),
        pytest.param("chunks", jax.hessian, marks=pytest.mark.slow),
        pytest.param("stepwise", jax.grad, marks=pytest.mark.slow),
    ],
)
def test_derivatives_through_the_loop(way, derivative):
    def step(total, x):
        return total + jnp.log(total * x).mean()

    def fn(s):
        return derivative(lambda w: s.reduce(w, step))(2.0)

    def reference(batches):
        def loop(w):
            for x in batches:
                w = step(w, x)
            return w

        return derivative(loop)(2.0)

    with ways.WAYS[way]():
        got = programs.on_each(fn, fl.SequenceType(ROWS))(BATCHES)
    programs.assert_close(got, list(map(jax.jit(reference), BATCHES)))


def test_a_sequence_passes_between_computations_and_calls(every_way):
    prepare = tff_xla.computation(
        lambda s: s.batch(2).map(lambda x: x * jnp.ones(())), INTEGERS
    )
    means = tff_xla.computation(
        lambda s: s.reduce(0.0, lambda t, x: t + x.mean()),
        prepare.type_signature.result,
    )
    assert str(prepare.type_signature.result) == "float32[?]*"

    @fl.federated_computation(at_clients(INTEGERS))
    def both(data):
        batches = fl.federated_map(prepare, data)
        return batches, fl.federated_map(means, batches)

    @fl.federated_computation(at_clients(prepare.type_signature.result))
    def second(batches):
        return fl.federated_map(means, batches)

    batches, first = both(CLIENTS)
    want = [sum(x.mean() for x in batched(xs, 2)) for xs in CLIENTS]
    programs.assert_close((first, second(batches)), (want, want))


def test_a_sequence_that_depends_on_a_padded_tensor(every_way):
    fn = programs.on_each(lambda x, s: s.map(lambda k: k * x), (ROWS, INTEGERS))
    got = fn([([1, 2], [3, 4]), ([5], [6])])
    assert [[x.tolist() for x in own] for own in got] == [[[3, 6], [4, 8]], [[30]]]


def test_batching_uneven_elements_is_an_error(every_way):
    fn = programs.on_each(lambda s: s.batch(2), fl.SequenceType(ROWS))
    assert [x.shape for x in fn([[[1], [2], [3, 4]]])[0]] == [(2, 1), (1, 2)]
    with pytest.raises(ValueError, match="different shapes"):
        fn(BATCHES)


def test_sequence_sum_and_an_unplaced_sequence(every_way):
    total = fl.federated_computation(lambda x: fl.sequence_sum(x), at_clients(INTEGERS))
    assert total(CLIENTS) == [28, 0, 8, 30]
    assert (
        tff_xla.computation(lambda s: s.reduce(1, jnp.multiply), INTEGERS)([2, 3]) == 6
    )


def test_a_shuffle_does_not_depend_on_the_longest_client(compiled):
    def digest(xs):
        shuffled = xs.shuffle(jax.random.key(3))
        return shuffled.reduce((0, 0), lambda s, x: (s[0] + x, (7 * s[1] + x) % 9973))

    run = programs.on_each(digest, fl.SequenceType(np.int32))
    clients = [np.arange(n, dtype=np.int32) for n in (18, 19, 75, 76, 300)]
    got = [tuple(map(int, x)) for x in run(tff_xla.Population(clients))]
    assert [total for total, _ in got] == [client.sum() for client in clients]
    assert got[:4] == [tuple(map(int, x)) for x in run(clients[:4])]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tff_xla.FallbackWarning")
@pytest.mark.parametrize("epochs", [1, 100])
@pytest.mark.parametrize("lengths", [(200, 70), (9, 4)])
def test_len_of_large_shuffled_batches(compiled, lengths, epochs):
    def total(data):
        def epoch(number, state):
            batches = data.shuffle(jax.random.key(number)).repeat(epochs).batch(128)
            return batches.reduce(state, lambda t, x: t + x.sum() / len(x))

        return jax.lax.fori_loop(0, 2, epoch, 0.0)

    run = programs.on_each(total, fl.SequenceType(np.float32))
    got = run([np.ones(n, np.float32) for n in lengths])
    programs.assert_close(got, [2 * -(-n * epochs // 128) for n in lengths])


@pytest.mark.parametrize("size", [10**9, 2**31, 2**63 - 1])
def test_a_batch_size_beyond_every_client_means_one_batch(size, compiled):
    def squares(xs):
        rows = xs.map(lambda x: jnp.full(784, x))
        return rows.batch(size).reduce(0, lambda total, x: total + x[:, 0].sum() ** 2)

    run, clients = programs.on_each(squares, INTEGERS), [*CLIENTS, [1] * 300]
    assert list(run(clients)) == [sum(xs) ** 2 for xs in clients]
    assert tff_xla.explain(run, clients).memory < 10**8
