"""Arguments as users pass them, and the errors for those that are wrong."""

import collections

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, WEIGHTS, at_clients

pytestmark = pytest.mark.usefixtures("compiled")

fed_avg = programs.make_fed_avg()
total = fl.federated_computation(fl.federated_sum, at_clients(np.int32))
CLIENTS = programs.make_clients([6, 3, 9])
Batch = collections.namedtuple("Batch", "x y")


def each_batch(fn):
    return [[fn(*batch) for batch in client] for client in CLIENTS]


def reusing_a_buffer(client):
    xs, ys = np.zeros((4, 3), np.float32), np.zeros(4, np.float32)
    for x, y in client:
        xs[: len(y)], ys[: len(y)] = x, y
        yield xs[: len(y)], ys[: len(y)]


FORMS = {
    "lists": lambda: each_batch(lambda x, y: [x.tolist(), y.tolist()]),
    "float64": lambda: each_batch(lambda x, y: (x.astype(float), y.astype(float))),
    "jax": lambda: each_batch(lambda x, y: (jnp.asarray(x), jnp.asarray(y))),
    "strided": lambda: each_batch(
        lambda x, y: (np.asfortranarray(x), y.repeat(2)[::2])
    ),
    "big-endian": lambda: each_batch(lambda x, y: (x.astype(">f4"), y)),
    "named tuples": lambda: each_batch(Batch),
    "generators": lambda: (iter(client) for client in CLIENTS),
    "reused buffers": lambda: map(reusing_a_buffer, CLIENTS),
    "dict values": lambda: dict(enumerate(CLIENTS)).values(),
}


@pytest.mark.parametrize("wrap", [lambda x: x, tff_xla.Population])
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_client_data(form, wrap):
    model = {"w": WEIGHTS["w"].tolist(), "b": 0.5}
    got = fed_avg(data=wrap(FORMS[form]()), model=model)
    programs.assert_close(got, programs.numpy_fed_avg(WEIGHTS, CLIENTS))


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_arrays_with_a_client_axis(array):
    type_spec = {"b": np.float32, "a": (fl.TensorType(np.float32, [2]), np.float32)}
    fn = programs.on_each(lambda v: v["b"] * v["a"][0] + v["a"][1], type_spec)
    stacked = {
        "a": (array([[1.0, 2], [3, 4]]), array([5.0, 6])),
        "b": array([10.0, 20]),
    }
    programs.assert_close(fn(stacked), [np.array([15, 25]), np.array([66, 86])])


def with_batch(batch):
    return [CLIENTS[0], CLIENTS[1], [CLIENTS[2][0], batch]]


X, Y = CLIENTS[0][0]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (
            WEIGHTS,
            with_batch((X[:, :2], Y)),
            r"data, client 2, element 1\[0\]: expected float32\[\?,3\], got .*\[4,2\]",
        ),
        (
            WEIGHTS,
            with_batch((X,)),
            r"client 2, element 1: expected <.*got a tuple of 1",
        ),
        (WEIGHTS, with_batch((X, ["a"] * 4)), r"element 1\[1\]: expected float32"),
        (WEIGHTS, with_batch((X, Y * 1j)), "got complex64"),
        (WEIGHTS, with_batch((X, [1, [2]])), r"element 1\[1\]"),
        (WEIGHTS, with_batch((X, [1, None])), r"element 1\[1\]"),
        (WEIGHTS, [CLIENTS[0], None], "client 1: expected a list .* got None"),
        (WEIGHTS, CLIENTS[0], "client 0, element 0: expected <"),
        (WEIGHTS, dict(enumerate(CLIENTS)), "Population"),
        (WEIGHTS, tff_xla.Population({"ann": [(X, X)]}), "client 'ann', element 0"),
        ({"w": X[0]}, CLIENTS, r"model: expected <b=.*got the fields \['w'\]"),
        (WEIGHTS | {"c": 1}, CLIENTS, "'c'"),
        (
            {"w": X, "b": 0},
            CLIENTS,
            r"model.w: expected float32\[3\], got float32\[4,3\]",
        ),
    ],
)
def test_errors_say_where_and_what(model, data, message):
    with (
        ways.counting_compilations() as seen,
        pytest.raises(TypeError, match=message),
    ):
        fed_avg(model, data)
    assert not seen


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 1.5, np.nan, 2**70])
def test_a_number_that_does_not_fit(value):
    assert total([np.int64(1), 2.0, True]) == 4
    with pytest.raises(ValueError, match="client 1: expected int32"):
        total([1, value])


def test_client_counts_must_agree():
    type_spec = at_clients(np.float32)
    mean = fl.federated_computation(
        lambda x, w: fl.federated_mean(x, w), type_spec, type_spec
    )
    with pytest.raises(ValueError, match=r"w: expected 2 clients.*got 3"):
        mean([1, 2], [1, 2, 3])


def test_a_computation_as_an_argument():
    @fl.federated_computation(fl.FunctionType(ROWS, np.float32), at_clients(ROWS))
    def total(fn, x):
        return fl.federated_sum(fl.federated_map(fn, x))

    assert total(tff_xla.computation(lambda x: x.max(), ROWS), [[1, 2], [4]]) == 6
    assert total(tff_xla.computation(lambda x: x.min()), [[1, 2], [4]]) == 5
    with pytest.raises(TypeError, match="fn: expected a computation"):
        total(np.max, [[1]])


def test_a_tracer_is_refused():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda model: fed_avg(model, CLIENTS))(WEIGHTS)


def test_a_list_is_a_list_of_clients():
    first = programs.on_each(lambda pair: pair[0], (np.float32, np.float32))
    assert first([[1, 2], [3, 4]]) == [1, 3]
    assert first((np.array([1, 2]), np.array([3, 4]))) == [1, 2]
    with pytest.raises(TypeError, match="client 0"):
        first([np.array([1, 2]), np.array([3, 4])])
    key = jax.random.key(1)
    draw = programs.on_each(lambda k: jax.random.bits(k), tff_xla.type_of(key))
    assert draw([key]) == draw((key,)) == draw(key[None]) == [jax.random.bits(key)]


def test_stacked_pytrees_with_empty_parts():
    fn = programs.on_each(lambda v: v["x"], tff_xla.type_of({"x": 0, "y": (None, ())}))
    assert fn({"x": np.arange(3), "y": (None, ())}) == [0, 1, 2]


def test_huge_integers_in_a_list():
    same = tff_xla.computation(lambda x: x, fl.TensorType(np.uint64, [2]))
    assert same([2**63 + 1, 1]).tolist() == [2**63 + 1, 1]


def test_a_dict_of_stacked_arrays_gives_each_client_a_sequence(compiled):
    member = fl.SequenceType(fl.to_type({"x": np.float32, "y": np.float32}))
    dot = programs.on_each(
        lambda data: data.reduce(0.0, lambda t, e: t + e["x"] * e["y"]), member
    )
    x = np.arange(12).reshape(3, 4)
    assert dot({"y": x + 1, "x": x}) == (x * (x + 1)).sum(1).tolist()
