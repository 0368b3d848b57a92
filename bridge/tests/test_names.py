"""A client's name is cut out of a local computation, whose rest is compiled."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, on_clients

from tff_xla_bridge import FallbackWarning

CLIENT = tff.StructWithPythonType([np.str_, tff.SequenceType(np.int64)], tuple)
CLIENTS = [(name, tf.data.Dataset.range(n)) for name, n in [("idle", 3), ("b7", 5)]]


def digest(numbers, salt=0):
    return numbers.reduce(np.int64(0), lambda s, i: (31 * s + i + salt) % 99991)


def in_a_test(name, numbers):
    is_idle = tf.equal(tf.strings.substr(name, 0, 4), "idle")
    total = tf.cond(is_idle, lambda: np.int64(-1), lambda: digest(numbers))
    return collections.OrderedDict(total=total, who=name, tag=name + "!")


@tf.function
def in_control_flow(name, numbers):
    total = np.int64(0)
    for step in tf.range(3):
        if step > 0:
            total += tf.strings.to_hash_bucket_fast(name, 100)
        for i in numbers:
            total += i if name == "idle" else 2 * i
    return total


def in_a_table(name, numbers):
    pairs = tf.lookup.KeyValueTensorInitializer(["b7", "c"], np.int64([5, 6]))
    return digest(numbers, tf.lookup.StaticHashTable(pairs, -1)[name])


@tf.function
def opening_data(name, numbers):
    letters = tf.data.Dataset.from_tensor_slices(tf.strings.bytes_split(name))
    own = letters.map(lambda x: tf.strings.to_hash_bucket_fast(x, 50)).shuffle(
        9, seed=1
    )
    return digest(own) + digest(numbers), digest(own)


@pytest.mark.parametrize("fn", [in_a_test, in_control_flow, in_a_table, opening_data])
def test_the_rest_is_compiled(compiled, native, fn):
    agree(compiled, native, on_clients(lambda a, b: fn(a, b), CLIENT), CLIENTS)


def test_work_that_would_fail_outside_its_branch(lenient, native):
    @tf.function
    def local(name, numbers):
        total = digest(numbers)
        if total > 1000:
            total += tf.strings.to_number(tf.strings.substr(name, 1, 1), tf.int64)
        return total

    with pytest.warns(FallbackWarning):
        agree(lenient, native, on_clients(lambda a, b: local(a, b), CLIENT), CLIENTS)
