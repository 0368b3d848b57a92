"""Each rewrite equals the operation that it replaces."""

import federated_language as fl
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import tff_xla
from tests import programs
from tests.passes.padding import oracle
from tff_xla._src.base import compat, jaxprs
from tff_xla._src.passes import repairs, targets
from tff_xla._src.passes.pipeline import Pipeline

REWRITE = Pipeline(targets.CPU).rule
RNG = np.random.default_rng(0)


def compare(fn, *shapes):
    """Compares values and gradients; returns the primitives that are left."""
    # Small integers make ties, and sums that are exact in any order.
    args = [RNG.integers(-2, 3, shape).astype(np.float32) for shape in shapes]

    def with_gradients(*args):
        value, backward = jax.vjp(fn, *args)
        return value, backward(jnp.arange(value.size).reshape(value.shape) % 3 - 1.0)

    def rewritten(*args):
        traced, consts = jaxprs.trace(with_gradients, *args)
        return Pipeline(targets.CPU).evaluate(traced.jaxpr, args, consts)

    program = jax.jit(rewritten).trace(*args)
    got = list(program.lower().compile(oracle.QUICKLY)(*args))
    want = jax.tree.leaves(oracle.compiled(with_gradients, *args)(*args))
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, want
    )
    return {eqn.primitive.name for eqn in jaxprs.walk(program.jaxpr)}


@pytest.mark.parametrize(
    ("channels", "groups", "replaced"),
    [(3, 1, True), (16, 1, False), (4, 4, True)],
    ids=["patches", "direct", "depthwise"],
)
def test_each_form_of_a_convolution(channels, groups, replaced):
    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, [2], [(-1, 2)], [1], [2], feature_group_count=groups
        )

    left = compare(convolve, (2, channels, 12), (4, channels // groups, 3))
    assert ("conv_general_dilated" not in left) == replaced


@pytest.mark.slow
@pytest.mark.parametrize("depthwise", [False, True])
@hypothesis.given(st.data())
def test_convolutions(depthwise, data):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank = data.draw(st.sampled_from([2, 2, 1, 3]))
    groups = data.draw(st.sampled_from([2, 4] if depthwise else [1, 1, 2]))
    channels = 1 if depthwise else data.draw(st.sampled_from([1, 3, 16]))
    orders = [tuple(data.draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    options = {
        "window_strides": each(1, 2),
        "padding": list(zip(each(-1, 2), each(0, 2), strict=True)),
        "lhs_dilation": each(1, 2),
        "rhs_dilation": each(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*orders),
        "feature_group_count": groups,
    }
    x = np.array([3, channels * groups, *each(6, 8)])[np.argsort(orders[0])]
    kernel = np.array([4, channels, *each(1, 3)])[np.argsort(orders[1])]
    left = compare(lambda x, k: lax.conv_general_dilated(x, k, **options), x, kernel)
    if depthwise and groups == 4 and rank < 3:
        assert "conv_general_dilated" not in left


@pytest.mark.parametrize(
    ("window", "strides", "padding", "replaced"),
    [
        ((1, 2, 2, 1), (1, 2, 2, 1), "VALID", True),
        ((1, 3, 2, 1), (1, 3, 2, 1), "VALID", True),
        ((2, 1, 1, 3), (2, 1, 1, 3), "VALID", True),
        ((1, 2, 2, 1), (1, 2, 2, 1), "SAME", False),
        ((1, 3, 3, 1), (1, 2, 2, 1), "VALID", False),
    ],
)
def test_pools(window, strides, padding, replaced):
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)

    left = compare(pool, (2, 7, 6, 3))
    assert ("select_and_scatter_add" not in left) == replaced
    assert ("reduce_window_max" not in left) == replaced


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: lambda x, w: lax.cond(x[0, 0] > -5, f, lambda x, w: -f(x, w), x, w),
        lambda f: lambda x, w: lax.map(lambda y: f(y, w), jnp.stack([x, -x])),
    ],
)
def test_products_at_any_depth(wrap):
    assert "optimization_barrier" in compare(wrap(jnp.dot), (4, 200), (200, 100))
    assert "optimization_barrier" not in compare(wrap(jnp.dot), (200, 130), (130, 40))


def by_platform(fn, x):
    return lax.platform_dependent(x, tpu=lambda x: -fn(x), default=fn)


def in_a_mapped_while(fn, x):
    """The members take 0, 1 and 2 steps."""

    def member(steps):
        return lax.fori_loop(0, steps, lambda _, x: fn(x), x)

    return jax.vmap(member)(jnp.arange(3))


def has_negative_padding(eqn):
    convolves = eqn.primitive.name == "conv_general_dilated"
    return convolves and np.min(eqn.params["padding"]) < 0


@pytest.mark.parametrize("rule", [REWRITE, repairs.repaired])
@pytest.mark.parametrize("wrap", [by_platform, in_a_mapped_while])
def test_rules_reach_inside_unusual_control_flow(wrap, rule):
    x = RNG.integers(-2, 3, (1, 1, 6)).astype(np.float32)

    def convolve(x):
        return lax.conv_general_dilated(x, np.float32([[[2, 1]]]), [1], [(-1, 2)])

    def reference(x):
        x = jnp.pad(x, [(0, 0), (0, 0), (0, 2)])
        return 2 * x[..., 1:-1] + x[..., 2:]

    traced, consts = jaxprs.trace(lambda x: wrap(convolve, x), x)
    program = jax.jit(lambda x: traced(consts, x, rule=rule)).trace(x)
    assert any(map(has_negative_padding, jaxprs.walk(traced.jaxpr)))
    assert not any(map(has_negative_padding, jaxprs.walk(program.jaxpr)))
    want = jax.jit(lambda x: wrap(reference, x))(x)
    np.testing.assert_array_equal(program.lower().compile()(x), want)
    if wrap is by_platform:  # The choice must still be made when it is lowered.
        [cond] = (e for e in jaxprs.walk(program.jaxpr) if e.primitive.name == "cond")
        assert list(map(list, compat.platforms_of(cond))) == [["tpu"], ["default"]]


@pytest.mark.slow
@hypothesis.given(st.data())
def test_products(data):
    sizes = st.sampled_from([1, 2, 5, 40])
    summed = data.draw(st.lists(sizes, min_size=1, max_size=2))
    shapes, axes = [], []
    for _ in range(2):
        shape = summed + data.draw(st.lists(sizes, max_size=2))
        order = data.draw(st.permutations(range(len(shape))))
        shapes.append([shape[i] for i in order])
        axes.append([order.index(i) for i in range(len(summed))])
    compare(lambda a, b: lax.dot_general(a, b, (axes, ((), ()))), *shapes)


def test_a_product_with_a_python_number():
    compare(lambda x: jnp.dot(2.0, x), (3,))


@pytest.mark.parametrize("groups", [1, 2])
def test_short_floats_under_strict_promotion(groups):
    def fn(x, kernel):
        x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
        y = lax.conv_general_dilated(x, kernel, [1], "SAME", feature_group_count=groups)
        return jnp.take_along_axis(y, np.ones((2, 2, 1), np.int32), -1).astype(float)

    args = np.ones((2, 2, 4), np.float32), np.ones((2, 2 // groups, 3), np.float32)
    gradient = jax.grad(lambda *args: fn(*args).sum(), (0, 1))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        traced, consts = jaxprs.trace(gradient, *args)
        got = jax.jit(lambda *a: traced(consts, *a, rule=REWRITE))(*args)
    jax.tree.map(np.testing.assert_array_equal, got, jax.jit(gradient)(*args))


def test_the_gradient_of_a_dense_layer_on_sequences():
    assert "optimization_barrier" in compare(jnp.dot, (3, 50, 140), (140, 40))


@pytest.mark.parametrize("mode", ["clip", "fill"])
@pytest.mark.parametrize("shape", [(6, 4), (2, 3, 4)])
def test_picking_one_entry_of_each_row(shape, mode):
    labels = np.array([0, 3, -1, 4, -9, 2]).reshape(*shape[:-1], 1)

    def pick(x):
        return jnp.take_along_axis(x, labels, -1, mode=mode, fill_value=0)

    assert "scatter-add" not in compare(pick, shape)


def test_one_entry_of_a_table_is_left_to_a_scatter():
    assert "scatter-add" in compare(lambda x: x.at[np.array([2])].add(1), (5,))


@pytest.mark.parametrize("index", [-3, 2, 9])
@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_picking_one_window(index, mode):
    numbers = lax.GatherDimensionNumbers((0, 1), (1,), (1,))

    def pick(x):
        return lax.gather(
            x, np.array([index], np.int32), numbers, (2, 1, 3), mode=mode, fill_value=0
        )

    assert "scatter-add" not in compare(pick, (2, 4, 5))
    with jax.enable_x64(True):  # As in a program, where sizes may be NumPy's integers.
        x = jax.ShapeDtypeStruct(tuple(np.array([2, 4, 5])), np.float32)
        traced, consts = jaxprs.trace(jax.grad(lambda x: pick(x).sum()), x)
        got = jax.eval_shape(lambda x: traced(consts, x, rule=REWRITE), x)
    assert (got.shape, got.dtype) == (x.shape, x.dtype)


@pytest.mark.parametrize(
    ("channels", "side"), [(16, 9), pytest.param(32, 20, marks=pytest.mark.slow)]
)
def test_the_gradient_of_a_convolution_with_wide_padding(channels, side, compiled):
    """It has negative padding, for which JAX 0.10 gives garbage on a CPU."""
    rng, numbers = np.random.default_rng(0), ("NHWC", "HWIO", "NHWC")
    x = rng.integers(-2, 3, (2, side, side, channels)).astype(np.float32)
    kernel = rng.integers(-2, 3, (2, 2, channels, channels)).astype(np.float32)

    def convolve(x):
        return lax.conv_general_dilated(
            x, kernel, (1, 1), [(2, 0)] * 2, dimension_numbers=numbers
        )

    def backward(cotangent):
        return jax.vjp(convolve, x)[1](cotangent)[0]

    g = rng.integers(-2, 3, (2, side + 1, side + 1, channels)).astype(np.float32)
    padded = np.pad(g, [(0, 0), (0, 1), (0, 1), (0, 0)])
    want = sum(
        padded[:, 2 - i :, 2 - j :][:, :side, :side] @ kernel[i, j].T
        for i, j in np.ndindex(2, 2)
    )
    got = programs.on_each(backward, tff_xla.type_of(g))([g] * 3)
    np.testing.assert_array_equal([*got, tff_xla.computation(backward)(g)], [want] * 4)
    each = tff_xla.to_jax(programs.on_each(convolve, tff_xla.type_of(x)))
    [got] = jax.vjp(each, np.stack([x] * 3))[1](np.stack([g] * 3))
    np.testing.assert_array_equal(got, [want] * 3)
    [got] = jax.vjp(tff_xla.to_jax(tff_xla.computation(convolve)), x)[1](g)
    np.testing.assert_array_equal(got, want)


def own_slice(i):
    return lax.dynamic_slice(jnp.arange(9) * i, [i - 4], [3])


@pytest.mark.parametrize(
    "fn",
    [
        lambda y, i: y.at[i].set(11),
        lambda y, i: y.at[i].max(11),
        lambda y, i: y[None].at[0, i].set(11),
        lambda y, i: lax.dynamic_slice(y, [i.astype(np.uint8)], [2]),
        lambda y, i: own_slice(i)[i],
        lambda y, i: own_slice(i)[i[None]],
        lambda y, i: own_slice(i).at[i].set(1),
    ],
)
def test_an_index_out_of_range_in_a_slice_of_a_slice(fn, compiled):
    """JAX 0.10 merges the two, and then reads outside the first."""
    rows = [9, 1, 9, 4], [4, 1], [7, 1, 4, 2], [2, 5]
    clients = list(zip(map(np.int32, rows), np.int32([5, 4, -7, -6]), strict=True))
    member = fl.to_type((fl.TensorType(np.int32, [None]), np.int32))
    got = programs.on_each(lambda client: fn(*client), member)(clients)
    for result, client in zip(got, clients, strict=True):
        np.testing.assert_array_equal(result, fn(*map(jnp.asarray, client)))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.filterwarnings("ignore::tff_xla.FallbackWarning")
def test_negative_padding_in_code_that_runs_stepwise(wrap, compiled):
    x = RNG.integers(-2, 3, (2, 9, 9, 16)).astype(np.float32)
    kernel = RNG.integers(-2, 3, (2, 2, 16, 16)).astype(np.float32)

    @wrap
    def convolve(x):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(
            x, kernel, (1, 1), [(-1, 1)] * 2, dimension_numbers=numbers
        )

    def joined(xs):  # A state that grows is not compiled.
        return xs.reduce(x[:0, 1:, 1:], lambda s, x: jnp.concatenate([s, convolve(x)]))

    padded = np.pad(x[:, 1:, 1:], [(0, 0), (0, 1), (0, 1), (0, 0)])
    want = sum(
        padded[:, i : i + 8, j : j + 8] @ kernel[i, j] for i, j in np.ndindex(2, 2)
    )
    run = tff_xla.computation(joined, fl.SequenceType(tff_xla.type_of(x)))
    np.testing.assert_array_equal(run([x]), want)
