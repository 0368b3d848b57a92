"""Random code for each kernel, and its comparison with XLA's own operations.

The numbers are small integers, so sums are exact in any order and ties are common. As a
script it runs some of each kind, with the library whose path follows their number.
"""

import contextlib
import ctypes
import math
import operator
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import jaxprs
from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.random import distributions, philox
from tff_xla._src.passes import kernels, repairs, targets, thresholds
from tff_xla._src.passes.kernels import (
    buffers,
    library,
    loops,
    pages,
    pools,
    products,
    reductions,
    regions,
    sorts,
    sparse,
    splits,
)
from tff_xla._src.passes.pipeline import Pipeline

# The maximum of XLA's library, unlike that of its own loops, skips a NaN.
QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_experimental_ynn_fusion_type": "",
}


@contextlib.contextmanager
def everywhere(all_fused=1):
    """Uses the kernels however small an operation is, and shares each among threads.

    About half of the products are also packed and cut into blocks, as large ones are.
    """
    with (
        mock.patch.multiple(
            thresholds, FEWEST_MULTIPLICATIONS=1, FEWEST_ELEMENTS=1, FEWEST_FUSED=1
        ),
        mock.patch.object(thresholds, "FEWEST_ALL_FUSED", all_fused),
        mock.patch.object(thresholds, "HUGE_PAGE_ELEMENTS", 2**10),
        mock.patch.object(products, "_WORK_PER_THREAD", 2**10),
        mock.patch.object(products, "_has_tiny_blocks", lambda n: n.bit_count() % 2),
        mock.patch.object(pools, "_ELEMENTS_PER_THREAD", 2**8),
        mock.patch.object(sparse, "_MOST_COST", math.inf),
        mock.patch.multiple(loops, _ELEMENTS_PER_THREAD=2**8, _SMALLEST_BLOCK=1),
        mock.patch.object(reductions, "_MANY_FLAGS", 1),
        mock.patch.object(regions, "FEWEST_COLUMNS", 2),
        mock.patch.object(sorts, "_FEWEST_COLUMNS", 1),
    ):
        yield


def with_kernels(fn, *args):
    """Returns `fn` traced with the kernels in it."""
    traced, consts = jaxprs.trace(fn, *args)
    pipeline = Pipeline(targets.CPU_WITH_KERNELS)
    return jax.jit(lambda *a: pipeline.evaluate(traced.jaxpr, a, consts)).trace(*args)


def called(program):
    """Lists the kernels that a traced function calls."""
    eqns = (e for e in jaxprs.walk(program.jaxpr) if e.primitive.name == "ffi_call")
    return [e.params["target_name"].removeprefix("tff_xla_") for e in eqns]


def compare(fn, *args):
    """Asserts that the kernels change no number; returns the function with them."""
    program = with_kernels(fn, *args)
    traced, consts = jaxprs.trace(fn, *args)
    plain = jax.jit(lambda *a: traced(consts, *a, rule=repairs.repaired))
    want = jax.tree.leaves(plain.lower(*args).compile(QUICKLY)(*args))
    for got, expected in zip(
        program.lower().compile(QUICKLY)(*args), want, strict=True
    ):
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(
            np.float32(got), np.float32(expected), str(traced.jaxpr), strict=True
        )
    return program


class Case:
    """Writes a function. Its methods return functions of the list of its arguments."""

    def __init__(self, seed):
        self.rng, self.args = np.random.default_rng(seed), []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, percent):
        return self.rng.integers(100) < percent

    def argument(self, array):
        self.args.append(array)
        return operator.itemgetter(len(self.args) - 1)

    def array(self, shape, dtype=np.float32, odd=()):
        """A few of its numbers are from `odd`."""
        x = self.rng.integers(-2, 3, shape).astype(dtype)
        for number in odd:
            x.flat[self.rng.integers(x.size)] = number
        return self.argument(x)

    def view(self, shape, depth=2, **options):
        """Returns an array that may be a part of another, or in another order."""
        shape = list(shape)
        if not shape or not depth or self.chance(40):
            return self.array(shape, **options)
        axis, order = self.rng.integers(len(shape)), self.rng.permutation(len(shape))
        size = shape[axis]

        def resized(*sizes):
            return [*shape[:axis], *sizes, *shape[axis + 1 :]]

        source, move = self.pick(
            (np.array(shape)[np.argsort(order)], lambda x: x.transpose(order)),
            (shape, lambda x: lax.rev(x, [axis])),
            (resized(2 * size), lambda x: lax.slice_in_dim(x, 1, None, 2, axis)),
            (resized(size + 3), lambda x: lax.split(x, [3, size], axis)[1]),
            (resized(size, 1), lambda x: lax.squeeze(x, [axis + 1])),
            ([math.prod(shape)], lambda x: x.reshape(shape)),
            (shape[::-1], lambda x: x.reshape(shape)),
        )
        inner = self.view(map(int, source), depth - 1, **options)
        return lambda args: move(inner(args))

    def limit(self, size):
        return self.argument(np.int32(self.rng.integers(-1, size + 2)))

    def masked(self, x, limits):
        """As padding does it: zeros from each of `limits` on."""

        def run(args):
            value, keep = x(args), None
            for axis, limit in limits.items():
                real = lax.iota(np.int32, value.shape[axis]) < limit(args)
                real = lax.broadcast_in_dim(real, value.shape, [axis])
                keep = real if keep is None else keep & real
            return lax.select(keep, value, jnp.zeros_like(value)) if limits else value

        return run

    def followed(self, x):
        """Adds some of the operations that a kernel can take over, mostly in order."""
        shape = jax.eval_shape(x, self.args).shape
        axes = [a for a in range(len(shape)) if self.chance(25)]
        x = self.masked(x, {axis: self.limit(shape[axis]) for axis in axes})
        if self.chance(40):
            order = self.rng.permutation(len(shape))
            x, shape = _then(x, lambda x: x.transpose(order)), [shape[a] for a in order]
        if self.chance(15):
            x, shape = _then(x, jnp.ravel), [math.prod(shape)]
        trailing = shape[self.rng.integers(len(shape) + 1) :]
        column = [n if self.chance(50) else 1 for n in shape]
        steps = [
            (jnp.negative,),
            (jnp.multiply, ()),
            (jnp.add, self.pick(trailing, shape[-1:], column)),
            (self.pick(jnp.add, jnp.subtract, lambda x, y: y - x), shape),
            (jax.nn.relu,),
            (self.pick(_gated, lambda x, gate: jnp.where(gate > 0, x, x * 0)), shape),
        ]
        steps = [step for step in steps if self.chance(40)]
        if self.chance(20):
            self.rng.shuffle(steps)
        for fn, *shapes in steps:
            x = _then(x, fn, *map(self.array, shapes))
            x = _then(x, rounding.rounded) if self.chance(30) else x
        return x

    def sizes(self, count, most):
        """Returns sizes on both sides of a vector's, a tile's and a block's."""
        while True:
            sizes = [
                self.pick(1, 2, 3, 5, 7, 16, 33, 70, 150, 600) for _ in range(count)
            ]
            if math.prod(sizes) <= most:
                return sizes


def _gated(x, gate):
    return lax.select(gate > 0, x, jnp.zeros_like(x))


def _then(x, fn, *others):
    return lambda args: fn(x(args), *(other(args) for other in others))


def product(case):
    counts = [case.pick(0, 0, 1, 2), *(case.pick(0, 1, 1, 1, 2) for _ in range(3))]
    sizes = iter(case.sizes(sum(counts), 2**20))
    batch, terms, *free = ([next(sizes) for _ in range(n)] for n in counts)
    limits = {i: case.limit(n) for i, n in enumerate(terms) if case.chance(40)}
    odd = (np.nan, np.inf) if case.chance(30) else ()
    factors, summed, mapped = [], [], []
    for own in free:
        shape = batch + terms + own
        order = case.rng.permutation(len(shape)).tolist()
        mapped.append([order.index(i) for i in range(len(batch))])
        summed.append([order.index(len(batch) + i) for i in range(len(terms))])
        dtype = jnp.bfloat16 if case.chance(15) else np.float32
        x = case.view([shape[i] for i in order], dtype=dtype, odd=odd)
        ends = {summed[-1][i]: limit for i, limit in limits.items() if case.chance(90)}
        factors.append(case.masked(x, ends))
    numbers = summed, mapped

    def multiply(a, b):
        return lax.dot_general(a, b, numbers, preferred_element_type=np.float32)

    return case.followed(_then(factors[0], multiply, factors[1]))


def convolution(case):
    rank, groups = case.pick(2, 2, 1, 3), case.pick(1, 1, 1, 2, 5, 20)
    channels, features = case.pick((1, 1), (1, 1), (1, 4), (3, 7), (17, 3), (2, 35))
    if groups == 1 and case.chance(30):
        channels, features = case.pick((40, 20), (3, 70))

    def each(*options):
        return [case.pick(*options) for _ in range(rank)]

    usual = [(0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))]
    orders = [tuple(case.rng.permutation(rank + 2).tolist()) for _ in range(3)]
    orders = [*usual, usual[0]] if case.chance(60) else orders
    options = {
        "window_strides": each(1, 1, 2, 3),
        "padding": list(zip(each(-1, 0, 1, 1, 4), each(0, 1, 2), strict=True)),
        "lhs_dilation": each(1, 1, 1, 2, 3),
        "rhs_dilation": each(1, 1, 1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*orders),
        "feature_group_count": groups,
    }
    examples = case.pick(1, 3, 9)
    shapes = [
        [examples, channels * groups, *each(*(6, 7, 9)[: 4 - rank])],
        [features * groups, channels, *each(1, 2, 3)],
    ]
    x, kernel = (
        case.view([shape[i] for i in np.argsort(order)], depth=1)
        for shape, order in zip(shapes, orders, strict=False)
    )

    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, **options)

    forward = _then(x, convolve, kernel)
    if (wanted := case.pick(None, 0, 1)) is None:
        return case.followed(forward)
    g = case.array(jax.eval_shape(forward, case.args).shape)
    if case.chance(50):
        limit = case.limit(examples)
        x, g = (
            case.masked(x, {orders[0][0]: limit}),
            case.masked(g, {orders[2][0]: limit}),
        )
    gradient = _then(
        x, lambda x, k, g: jax.vjp(convolve, x, k)[1](g)[wanted], kernel, g
    )
    return case.followed(gradient)


def sparse_convolution(case):
    """A convolution between ReLUs and a pool, or its gradients."""
    rank = case.pick(2, 2, 2, 1)
    channels, features = case.pick((1, 6), (6, 16), (3, 1), (32, 9), (37, 70), (70, 5))

    def each(*options):
        return [case.pick(*options) for _ in range(rank)]

    last = 0, rank + 1, *range(1, rank + 1)
    orders = case.pick(
        *[[last, (rank + 1, rank, *range(rank)), last]] * 3,
        [tuple(range(rank + 2))] * 3,
        [tuple(case.rng.permutation(rank + 2).tolist()) for _ in range(3)],
    )
    examples, window = case.pick(1, 3, 9), each(1, 2, 3, 3, 5, 7)
    shapes = [examples, channels, *each(9, 10, 14)], [features, channels, *window]
    # Not in the window: the kernels leave out its products with the padding.
    odd = case.pick((), (), (), (np.nan,), (np.inf,), (np.inf, -np.inf))
    x, kernel = (
        case.view([shape[i] for i in np.argsort(order)], 1, odd=odd * (i == 0))
        for i, (shape, order) in enumerate(zip(shapes, orders, strict=False))
    )
    options = {
        "window_strides": each(1, 1, 1, 1, 2, 3),
        "padding": list(zip(each(-1, 0, 1, 1, 4), each(-1, 0, 1, 2), strict=True)),
        "dimension_numbers": lax.ConvDimensionNumbers(*orders),
    }

    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, **options)

    if (wanted := case.pick(None, 0, 0, 1, 1)) is None:
        return case.followed(_then(_then(x, jax.nn.relu), convolve, kernel))
    y = case.array(jax.eval_shape(_then(x, convolve, kernel), case.args).shape)
    size, stride = case.pick((2, 2), (2, 2), (3, 2), (3, 3))
    pool = [
        [n if axis in orders[2][2:] else 1 for axis in range(rank + 2)]
        for n in (size, stride)
    ]

    def pooled(y):
        return lax.reduce_window(y, -np.inf, lax.max, *pool, "SAME")

    after = case.pick(
        pooled,
        jax.nn.relu,
        lambda y: pooled(jax.nn.relu(y)),
        lambda y: jax.nn.relu(pooled(y)),
    )
    shape = jax.eval_shape(_then(y, after), case.args).shape
    g = case.array(shape, odd=odd * (wanted == 0))
    g = _then(y, lambda y, g: jax.vjp(after, y)[1](g)[0], g)
    if case.chance(50):
        limit = case.limit(examples)
        x = case.masked(x, {orders[0][0]: limit})
        g = case.masked(g, {orders[2][0]: limit})

    def gradient(x, kernel, g):
        return jax.vjp(convolve, x, kernel)[1](g)[wanted]

    def of_each_example(x, kernel, g):
        axes = orders[0][0], None, orders[2][0]
        x, g = jnp.expand_dims(x, axes[0] + 1), jnp.expand_dims(g, axes[2] + 1)
        return jax.vmap(gradient, axes)(x, kernel, g)

    apart = wanted == 1 and case.chance(50)
    return case.followed(_then(x, of_each_example if apart else gradient, kernel, g))


def _beside_a_product(case, x):
    """Without one, no kernel is used."""
    return _then(x, lambda x, a: (x, a @ a), case.array((2, 2)))


def pool(case):
    rank = case.pick(2, 2, 1)
    space = [case.pick(3, 4, 6, 7, 12) for _ in range(rank)]
    shape = [case.pick(1, 3), *space, case.pick(2, 3, 6, 16, 35)]
    window, strides = ([1, *(case.pick(1, 2, 2, 3) for _ in space), 1] for _ in "ws")
    window[1:-1] = [window[1]] * rank if case.chance(50) else window[1:-1]
    strides = window if case.chance(50) else strides
    padding = case.pick("VALID", "SAME", [(0, 0), *[(2, 1)] * rank, (0, 0)])
    before = case.pick(jax.nn.relu, jnp.asarray)

    def pooled(x):
        return lax.reduce_window(before(x), -np.inf, lax.max, window, strides, padding)

    x = case.array(shape, odd=case.pick((), (np.nan, -np.inf, -np.inf, np.inf)))
    g = case.array(jax.eval_shape(_then(x, pooled), case.args).shape)
    both = _then(x, lambda x, g: (pooled(x), jax.vjp(pooled, x)[1](g)), g)
    return _beside_a_product(case, both)


def reduction(case):
    shape = case.sizes(case.pick(1, 2, 2, 3, 4), 2**17)
    axes = tuple(a for a in range(len(shape)) if case.chance(60))
    x = case.view(shape, odd=case.pick((), (np.nan,), (-np.inf,)))
    if case.chance(40):
        x = case.pick(_then(x, jnp.square), _then(x, jnp.multiply, case.view(shape)))
    x = case.masked(
        x, {a: case.limit(n) for a, n in enumerate(shape) if case.chance(20)}
    )
    reduce = case.pick(jnp.sum, jnp.sum, jnp.max)
    return _beside_a_product(case, case.followed(_then(x, lambda x: reduce(x, axes))))


_ELEMENTWISE = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    jnp.minimum,
    lambda x, y: 2 * x - 3 * y,
    lambda x, y: jnp.clip(x, -2, 2) ** 3 - jnp.abs(y) / 0.5,
    lambda x, y: jnp.where(x > y, -x, jnp.square(y)),
    lambda x, y: jnp.where((x <= y) & ~(y == 0), x, 1.0),
    lambda x, y: (x != y) * y + (jnp.isfinite(x) | (y >= 1)),
    lambda x, y: jnp.where(jnp.isnan(x).astype(np.int32) == 0, y, x),
    lambda x, y: x - y.max(-1, keepdims=True),
    lambda x, y: jnp.sign(x) + y,  # The kernel has no `sign`.
]


def elementwise(case):
    """Operations that share values, on broadcast arrays, as the steps of a loop."""
    shape = case.sizes(case.pick(1, 2, 2, 3, 4), 2**16)
    odd = case.pick((), (), (np.nan, np.inf))

    def operand():
        own = [n if case.chance(65) else 1 for n in shape]
        dtype = case.pick(*[np.float32] * 4, jnp.bfloat16, np.bool_)
        x = case.view(own, depth=1, dtype=dtype, odd=odd)
        return _then(x, lambda x: x.astype(np.float32))

    def two(count):
        return case.rng.integers(count, size=2)

    states = [case.array(shape) for _ in range(case.pick(1, 2, 3))]
    others = [operand() for _ in range(3)]
    given = len(states) + len(others)
    steps = [(case.pick(*_ELEMENTWISE), two(given + i)) for i in range(case.pick(3, 9))]
    renewed = [two(given + len(steps)) for _ in states]
    reducers = [
        (case.pick(jnp.sum, jnp.max), [a for a in range(len(shape)) if case.chance(50)])
        for _ in range(3)
    ]

    def run(args):
        def step(old, a):
            values = [*old, *(x(args) for x in others)]
            for fn, (i, j) in steps:  # Small whole numbers keep all of this exact.
                values.append(jnp.clip(fn(values[i], values[j]), -4, 4))
            new = [
                x + values[i] - values[j]
                for x, (i, j) in zip(old, renewed, strict=True)
            ]
            pairs = zip(reducers, values[::-1], strict=False)
            return new, (a @ a, [reduce(x, axes) for (reduce, axes), x in pairs])

        return lax.scan(
            lambda old, _: step(old, factor(args)), [x(args) for x in states], length=2
        )

    factor = case.array((2, 2))
    return run


def recurrence(case):
    """Steps of gradient descent on a recurrent layer, in a loop."""
    steps, rows, width = case.pick(1, 2, 3), case.pick(1, 3), case.pick(8, 20)
    reverse, joined = case.chance(50), case.chance(50)

    def loss(weights, xs):
        def cell(h, x):
            if joined:
                a, b = jnp.split(h @ jnp.concatenate(weights[:2], 1), 2, 1)
            else:
                a, b = h @ weights[0], x @ weights[1].T
            h = jax.nn.relu(a + weights[2]) + b + x
            h += lax.stop_gradient(h % 3 - h)
            return h, h

        h, ys = lax.scan(cell, xs[0], xs, reverse=reverse)
        return ((h + h @ weights[0]) * xs[0]).sum() + (ys * xs).sum()

    def train(xs, *weights):
        def step(_, weights):
            gradients = jax.grad(loss)([w % 3 - 1 for w in weights], xs)
            return [w - 2 * g for w, g in zip(weights, gradients, strict=True)]

        return lax.fori_loop(0, 2, step, list(weights))

    shapes = (steps, rows, width), (width, width), (width, width), (width,)
    xs, *weights = map(case.array, shapes)
    return _then(xs, train, *weights)


def draw(case):
    """Random bits for some keys, beside a product, without which XLA draws them."""
    keys, x = case.pick((), (1,), (2, 3)), case.array((3, 3))
    words = case.argument(case.rng.integers(2**32, size=(*keys, 2), dtype=np.uint32))
    shape = case.pick((), (5,), (64,), (3, 43), (2, 7, 11), (2**18 + 3,))
    dtype = case.pick(np.uint32, np.uint32, np.uint16, np.uint8)

    def bytes_of(words):
        bits = jax.random.bits(jax.random.wrap_key_data(words), shape, dtype)
        return lax.bitcast_convert_type(bits, np.uint8)

    for _ in keys:
        bytes_of = jax.vmap(bytes_of)
    return lambda args: (x(args) @ x(args), bytes_of(words(args)))


def sort(case):
    shape = [case.pick(1, 2, 5, 17, 70) for _ in range(case.pick(2, 3))]
    x = case.view(shape, odd=case.pick((), (np.nan, -0.0, np.inf, -np.inf)))
    axis, descending = case.rng.integers(len(shape)), case.chance(30)
    return _then(x, lambda x: jnp.sort(x, axis, descending=descending))


_WRITERS = (
    product,
    convolution,
    sparse_convolution,
    pool,
    reduction,
    elementwise,
    draw,
    recurrence,
    sort,
)
KINDS = {f.__name__: f for f in _WRITERS}
SHARES = {
    "product": 6,
    "convolution": 6,
    "sparse_convolution": 6,
    "pool": 2,
    "reduction": 3,
    "elementwise": 4,
    "draw": 2,
    "recurrence": 1,
    "sort": 2,
}


def check(kind, seed):
    """Compares one case, and returns the kernels that it called."""
    case = Case(seed)
    fn = KINDS[kind](case)
    with everywhere():
        try:
            return called(compare(lambda *args: fn(args), *case.args))
        except Exception as error:
            error.add_note(f"In check({kind!r}, {seed}).")
            raise


def check_the_rest():
    """Checks the kernels that no client's code calls, and returns them."""
    pipeline, x = Pipeline(targets.CPU_WITH_KERNELS), np.arange(2**20 + 3.0, dtype="f4")
    cuts = [1, 1, 8, 25]
    split = jax.make_jaxpr(lambda x: jnp.split(x, cuts))(x).jaxpr

    def fn(x, count):
        shapes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in (x, x[:3])]
        return (
            *splits.split_or_repaired(pipeline, split.eqns[-1], [x]),
            *buffers.new(shapes, pipeline, cleared=True),
            pages.advised(count, split, pipeline),
        )

    with everywhere():
        program = jax.jit(fn).trace(x, np.int32(7))
    results = program.lower().compile()(x, np.int32(7))
    for pair in zip(results, (*np.split(x, cuts), 0 * x, np.zeros(3), 7), strict=True):
        np.testing.assert_array_equal(*pair)
    return called(program) + check_draws()


def check_draws():
    """Checks TensorFlow's draws, with each length of the last group of four."""
    words = np.uint32([1, 2, 2**32 - 2, 2**32 - 1, 5, 6])
    stream, dtype = philox.Stream(list(words[:2]), list(words[2:])), np.dtype("f4")

    def draws():
        return [distributions.uniform(stream, (n,), dtype) for n in (1, 6, 7, 2**16)]

    program = with_kernels(draws)
    got, expected = (
        x.lower().compile(QUICKLY)() for x in (program, jax.jit(draws).trace())
    )
    for pair in zip(got, expected, strict=True):
        np.testing.assert_array_equal(*pair)
    return called(program)


def main(first, count, path=None):
    if path:
        library._load = lambda name: ctypes.CDLL(path)
    print(kernels.status().text)
    reached = set(check_the_rest())
    for kind, share in SHARES.items():
        seeds = range(int(first), int(first) + int(count) * share)
        calls = [kernel for seed in seeds for kernel in check(kind, seed)]
        reached.update(calls)
        print(kind, len(calls), flush=True)
    missed = set(library._KERNELS) - reached
    assert not missed, f"No case called {missed}."


if __name__ == "__main__":
    main(*sys.argv[1:])
