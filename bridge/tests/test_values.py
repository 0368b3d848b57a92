"""Arguments and results are as native takes and returns them."""

import collections
import re

import attrs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, assert_same, at_clients, identity, run

Pair = collections.namedtuple("Pair", ["b", "a"])


@attrs.define
class Record:
    count: object
    names: object


DTYPES = [np.bool_, np.int8, np.int16, np.int32, np.int64]
DTYPES += [np.uint8, np.uint16, np.uint32, np.uint64]
DTYPES += [np.float16, np.float32, np.float64, np.complex64, np.complex128]


def test_dtypes(bridge, native):
    @tff.tensorflow.computation([[t, tff.TensorType(t, [None, 2])] for t in DTYPES])
    def copy(pairs):
        return [[tf.identity(scalar), matrix[::-1]] for scalar, matrix in pairs]

    arrays = [np.array([[3, 0], [1, 100]]).astype(dtype) for dtype in DTYPES]
    agree(bridge, native, copy, [[array[0, 0], array.T] for array in arrays])


@pytest.mark.parametrize(
    ("type_spec", "value"),
    [
        (np.int64, 2**62 + 1),
        (np.float64, 0.1),
        (np.float32, tf.constant(1.5)),
        (tff.TensorType(np.int32, [2]), tf.Variable([1, 2])),
        (tff.TensorType(np.float32, [2, None]), [[1.0], [2.0]]),
        (tff.TensorType(np.float32, [None, 3]), np.zeros([0, 3], np.float32)),
        (np.str_, "text"),
        (np.str_, b"\xff\0a"),
        (tff.TensorType(np.str_, [None]), ["a", ""]),
        (tff.TensorType(np.str_, [None]), np.array(["ab", "c"])),
        (Pair(np.int32, [np.bool_, ()]), Pair(1, [True, ()])),
        (Record(np.int32, {"z": np.str_}), Record(1, {"z": "x"})),
        (tff.FederatedType(Pair(np.int32, np.int32), tff.SERVER), (1, 2)),
        (tff.FederatedType(np.int32, tff.CLIENTS, all_equal=True), 5),
        (
            at_clients(Pair(np.str_, tff.TensorType(np.int32, [None]))),
            [("a", [1]), ("b", [2, 3])],
        ),
        (tff.SequenceType(np.int32), [1, 2]),
        (tff.SequenceType(np.int32), []),
    ],
    ids=lambda x: str(x) if isinstance(x, tff.Type) else "",
)
def test_containers_and_bytes(bridge, native, type_spec, value):
    agree(bridge, native, identity(type_spec), value)


@pytest.mark.filterwarnings("ignore::tff_xla_bridge.FallbackWarning")
def test_a_dataset_that_a_local_computation_makes(bridge, native):
    @tff.tensorflow.computation(np.int64)
    def make(n):
        numbers = tf.data.Dataset.range(n)
        return numbers.map(lambda i: collections.OrderedDict(z=i, a=(-i, 0.5))).batch(2)

    agree(bridge, native, make, 5)


def test_the_default_number_of_clients(bridge, native):
    @tff.federated_computation
    def ones():
        each = tff.federated_eval(tff.tensorflow.computation(lambda: 1), tff.CLIENTS)
        return each, tff.federated_sum(each)

    assert agree(bridge, native, ones) == ([1, 1, 1], 3)


def test_no_clients(bridge, native):
    total = tff.federated_computation(
        lambda x: tff.federated_sum(x), at_clients(np.int32)
    )
    agree(bridge, native, total, [])


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        (np.int32, [1.5], "a value of type int32, got one of float."),
        (np.int32, [2**40], "a value of type int32, got one of int."),
        (np.float32, [np.float64(1)], "a value of type float32, got one of float64."),
        (np.str_, [1], "a value of type str, got one of int."),
        (
            tff.TensorType(np.int32, [2]),
            [[1, 2, 3]],
            "a value of type int32[2], got the shape (3,).",
        ),
        ([np.int32, np.int32], [(1,)], "a value of type <int32,int32>, got 1 fields."),
        (np.int32, 1, "a list for {int32}@CLIENTS, got int."),
    ],
)
def test_a_wrong_argument_is_refused(bridge, native, member, value, message):
    echo = identity(at_clients(member))
    with pytest.raises(TypeError):
        run(native, echo, value)
    with pytest.raises(TypeError, match=re.escape(f"Expected {message}")):
        run(bridge, echo, value)


def test_the_numbers_of_clients_must_agree(bridge):
    pair = tff.federated_computation(lambda a, b: (a, b), *[at_clients(np.int32)] * 2)
    with pytest.raises(ValueError, match="Conflicting cardinalities"):
        run(bridge, pair, [1], [1, 2])


def test_more_than_two_gigabytes(bridge):
    block = np.zeros(2**30 + 8, np.uint8)
    block[-1] = 7
    type_spec = tff.TensorType(np.uint8, [None])
    pair = tff.federated_computation(lambda a, b: (b, a), type_spec, type_spec)
    assert [(len(x), x[-1]) for x in run(bridge, pair, block, block)] == [
        (len(block), 7)
    ] * 2


def test_sparse_and_ragged_tensors_stand_for_their_parts(bridge):
    vector, indices = (np.float32, [None]), (np.int64, [None])
    sparse = [(np.int64, [None, 2]), vector, indices]
    echo = identity(at_clients([sparse, [vector, [indices]]]))
    ragged = tf.ragged.constant([[1.0, 2.0], [], [3.0]])
    clients = [(ragged.to_sparse(), ragged)] * 2
    parts = [x.numpy() for x in tf.nest.flatten(clients, expand_composites=True)]
    assert_same(tf.nest.flatten(run(bridge, echo, clients)), parts)
