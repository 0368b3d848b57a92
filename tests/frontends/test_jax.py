"""`tff_xla.computation` and `type_of`."""

import collections
import dataclasses
import functools
from typing import NamedTuple

import chex
import federated_language as fl
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tff_xla
from tests import programs
from tests.programs import ROWS, at_clients, at_server

pytestmark = pytest.mark.usefixtures("compiled")


class Pair(NamedTuple):
    second: object
    first: object


@flax.struct.dataclass
class State:
    weights: object
    name: str = flax.struct.field(pytree_node=False)


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, content):
        self.content = content

    def tree_flatten(self):
        return (self.content,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


X = np.arange(3, dtype=np.float32)
PYTREES = {
    "dict": {"w": X, "b": (X + 1, [X + 2])},
    "ordered": collections.OrderedDict(z=X, a=X + 1),
    "awkward keys": {"items": X, "a b": X + 1, "": X + 2},
    "integer keys": {2: X, 1: X + 1},
    "named tuple": Pair(X, X + 1),
    "optax": optax.chain(optax.clip(1.0), optax.adam(0.1)).init({"w": X}),
    "flax": State({"w": X}, "a name"),
    "registered": Box(Box(X)),
    "none": {"a": None, "b": X, "c": (), "d": {}},
    "bfloat16": jnp.ones(2, jnp.bfloat16),
}


@pytest.mark.parametrize("name", PYTREES)
def test_pytrees_come_back_as_they_went_in(name):
    tree, spec = PYTREES[name], tff_xla.type_of(PYTREES[name])

    @tff_xla.computation(spec)
    def double(x):
        assert jax.tree.structure(x) == jax.tree.structure(tree)
        return jax.tree.map(lambda a: a * 2, x)

    @fl.federated_computation(at_server(spec), at_clients(spec))
    def both(x, each):
        return fl.federated_map(double, x), fl.federated_map(double, each)

    want = jax.tree.map(lambda a: a * 2, tree)
    once, each = both(tree, [tree, want])
    assert jax.tree.structure(once) == jax.tree.structure(tree)
    chex.assert_trees_all_equal(once, each[0], want, double(tree))
    chex.assert_trees_all_equal_dtypes(once, want)


@pytest.mark.parametrize(
    "impl", [pytest.param("threefry2x32", marks=pytest.mark.slow), "rbg"]
)
def test_keys(impl):
    key = jax.random.key(3, impl=impl)
    split = tff_xla.computation(
        lambda k: tuple(jax.random.split(k)), tff_xla.type_of(key)
    )
    for got, want in zip(split(key), jax.random.split(key), strict=True):
        assert got.dtype == want.dtype and got == want


def test_a_node_with_other_static_fields_is_refused():
    comp = tff_xla.computation(lambda s: s.weights, tff_xla.type_of(State(X, "a")))
    with pytest.raises(TypeError, match=r"expected .*'a'.*got .*'b'"):
        comp(State(X, "b"))


def test_plain_dataclasses():
    @dataclasses.dataclass
    class Point:
        y: object
        x: object

    swap = tff_xla.computation(lambda p: Point(p.x, p.y))
    assert swap(Point(1, 2)) == Point(2, 1)


def test_dicts_keep_a_declared_order():
    spec = fl.to_type({"w": ROWS, "b": np.float32})
    comp = tff_xla.computation(lambda m: jax.tree.map(jnp.negative, m), spec)
    assert str(comp.type_signature.result) == "<w=float32[?],b=float32>"
    assert str(tff_xla.type_of({"w": 1, "b": 2.0})) == "<b=float32,w=int32>"
    programs.assert_close(comp({"b": 1.0, "w": X}), {"w": -X, "b": -1})


def test_polymorphic():
    @tff_xla.computation
    def add(x, y):
        return jax.tree.map(jnp.add, x, y)

    @fl.federated_computation(at_clients(ROWS))
    def twice(x):
        return fl.federated_map(add, (x, x))

    assert add(1, y=2) == 3
    programs.assert_close(
        add({"b": X, "a": 1.0}, {"a": 2.0, "b": X}), {"a": 3, "b": 2 * X}
    )
    programs.assert_close(twice([X, X[:1]]), [2 * X, 2 * X[:1]])


def test_a_computation_calls_another():
    total = tff_xla.computation(lambda x: x.sum())
    none = tff_xla.computation(lambda: np.float32(2))
    outer = programs.on_each(lambda x: total(x * x) + none(), ROWS)
    programs.assert_close(outer([X, X[:2]]), [7, 3])


@pytest.mark.parametrize(
    ("fn", "value"),
    [
        (lambda x: x + 1, np.int64(2**60 + 1)),
        (lambda x: x + 2**40, np.int64(2**60 + 1)),
        (lambda x: x.max() * np.int64(2**33), np.array([1, 2**20 + 1])),
        (lambda x: x * 0.1, np.float64(1 + 1e-12)),
        (lambda x: x * np.array([0.1, 0.7]), np.array([1 + 1e-12, 3])),
        (lambda x: x.mean(), np.array([1, 1 + 2**-40])),
    ],
)
def test_64_bits_are_exact(fn, value):
    [got] = programs.on_each(fn, tff_xla.type_of(value))([value])
    assert isinstance(got, np.ndarray) and got.dtype == fn(value).dtype
    np.testing.assert_array_equal(got, fn(value))


@pytest.mark.parametrize("x64", [False, True])
def test_default_dtypes_stay_the_users(x64):
    with jax.enable_x64(x64):
        comp = tff_xla.computation(
            lambda n: (n + 1, jnp.zeros(2), jnp.arange(2)), np.int64
        )
        big, zeros, arange = comp(2**50)
        assert int(big) == 2**50 + 1
        assert (zeros.dtype, arange.dtype) == (jnp.zeros(2).dtype, jnp.arange(2).dtype)
        assert zeros.dtype == (np.float64 if x64 else np.float32)
    assert not jax.config.jax_enable_x64


def test_results_are_device_arrays_and_not_weakly_typed():
    result = tff_xla.computation(lambda: 1.5)()
    assert isinstance(result, jax.Array) and not result.weak_type
    assert tff_xla.computation(lambda x: x + 1, np.float32)(jnp.asarray(1.0)) == 2


def test_strings_pass_through_a_compiled_computation():
    comp = tff_xla.computation(lambda name, x: (name, x + 1, "é"), np.str_, np.int32)
    assert comp("a\0", 1) == (b"a\0", 2, "é".encode())
    assert comp(b"b", 2)[0] == b"b"


def test_an_error_in_the_function_is_the_users_own():
    with pytest.raises(TypeError, match="incompatible shapes"):
        tff_xla.computation(lambda x: x + jnp.ones(4), fl.TensorType(np.float32, [3]))
    with pytest.raises(TypeError, match="federated_map"):
        tff_xla.computation(lambda x: x, at_clients(np.float32))
    with pytest.raises(TypeError, match="reduce"):
        tff_xla.computation(lambda xs: sum(xs), fl.SequenceType(np.float32))


def test_a_computation_of_another_process_is_refused():
    proto = tff_xla.computation(lambda: 1).to_proto()
    proto.xla.hlo_module.value = b"unknown"
    with pytest.raises(LookupError, match="another process"):
        fl.framework.ConcreteComputation.from_proto(proto)()


def test_closures_keep_the_values_of_their_definition():
    def scale(x):
        return x * rate

    comps, calls = [], 0
    for rate in (1, 2, 3):

        @tff_xla.computation(np.float32)
        def comp(x):
            nonlocal calls
            calls += 1
            return scale(x) + rate  # noqa: B023

        comps.append(comp)
    calls = 0
    assert [comp(1) for comp in comps] == [2, 4, 6]
    assert calls == 0  # The first trace serves.


def test_64_bit_constants_beside_float32():
    add = tff_xla.computation(
        lambda x, y: (x + np.int64(2**40), y), np.int64, np.float32
    )
    assert add(1, 0)[0] == 2**40 + 1
    scale = tff_xla.computation(
        lambda x, y: (x * np.float64(0.1), y), np.float64, np.float32
    )
    assert scale(1, 0)[0] == 0.1


def test_defaults_partials_and_jax_functions():
    def step(x, rate=1.0, *, bias=0.0):
        return x * rate + bias

    assert tff_xla.computation(functools.partial(step, bias=1.0), np.float32)(2) == 3
    assert tff_xla.computation(step, np.float32, np.float32)(2, rate=3) == 6
    assert tff_xla.computation(step)(2.0, bias=5.0) == 7
    assert tff_xla.computation(jnp.square, np.int32)(3) == 9


def test_classes_of_one_name_are_told_apart():
    same = tff_xla.computation(lambda x: x)
    for kind in (
        collections.namedtuple("Same", "a"),
        collections.namedtuple("Same", "a"),
    ):
        assert type(same(kind(1))) is kind


def test_the_type_of_an_abstract_key():
    shape = jax.eval_shape(jax.random.key, 0)
    assert tff_xla.type_of(shape) == tff_xla.type_of(jax.random.key(0))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k: x[::16],
        lambda x, k: k[:2],
        lambda x, k: jnp.sort(x)[: len(x) // 20],
        lambda x, k: jnp.convolve(x, k, "valid"),
        lambda x, k: jax.lax.top_k(x, 100)[0],
    ],
)
def test_the_sizes_of_a_result_may_depend_on_the_arguments(fn):
    x, k = np.arange(120, dtype=np.float32), np.ones(1, np.float32)
    programs.assert_close(tff_xla.computation(fn, ROWS, ROWS)(x, k), fn(x, k))


def test_a_dtype_that_federated_types_lack_names_the_remedy():
    with pytest.raises(TypeError, match=r"no float8_e4m3fn\. Pass another dtype"):
        tff_xla.type_of(np.zeros(2, jnp.float8_e4m3fn))


@pytest.mark.parametrize("sizes", [[[0, 0], [0]], [[0, 3], [2]], [[70_000, 1], [1]]])
@pytest.mark.parametrize("dropped", [0, 1])
def test_a_loop_sees_sizes_beyond_those_of_its_first_trace(compiled, sizes, dropped):
    def term(x):
        return x[:69_000].sum() + x[1:].size if x.shape[0] > 0 else 7.0

    kind = fl.SequenceType(fl.TensorType(np.float32, [None]))
    shorten = tff_xla.computation(lambda s: s.map(lambda x: x[dropped:]), kind)
    total = tff_xla.computation(lambda s: s.reduce(0.0, lambda a, x: a + term(x)), kind)

    @fl.federated_computation(fl.FederatedType(kind, fl.CLIENTS))
    def totals(data):
        return fl.federated_map(total, fl.federated_map(shorten, data))

    data = [[np.ones(n, np.float32) for n in client] for client in sizes]
    assert list(totals(data)) == [sum(term(x[dropped:]) for x in c) for c in data]
