import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
raw, sparse = tf.raw_ops, tf.sparse
INDICES = np.int64([[0, 1], [0, 3], [2, 0], [2, 1]])
VALUES = np.float32([-1, -2, 3, 0.5])
X = harness.floats(3, 4)


def tensor(indices, values):
    return tf.SparseTensor(indices, values, [3, 4])


@harness.parametrize("count", [0, 4])
def test_ops_that_keep_the_number_of_entries(count):
    def fn(indices, values, x):
        s = tensor(indices, values)
        return (
            (sparse.to_dense(s, 9.0), sparse.add(s, x), s * x[:, :1], s / x[0]),
            raw.SparseDenseCwiseAdd.__wrapped__(indices, values, [3, 4], x),
            sparse.sparse_dense_matmul(s, x, adjoint_a=True),
            sparse.sparse_dense_matmul(s, x, adjoint_b=True),
            (sparse.reduce_sum(s), sparse.reduce_sum(s, 0, keepdims=True)),
            (sparse.reduce_max(s, -1), sparse.softmax(s), sparse.transpose(s)),
            raw.SparseReshape.__wrapped__(indices, [3, 4], [2, -1, 2]),
        )

    harness.check_compiled(
        fn, INDICES[:count], VALUES[:count], X, batched=[0, 1][:count]
    )


def test_ops_that_change_the_number_of_entries():
    def fn(indices, values):
        s = tensor(indices, values)
        t = tensor([[0, 1], [1, 1], [2, 0]], values[1:] + 3)
        with tf.GradientTape() as tape:
            tape.watch(values)
            filled, empty = sparse.fill_empty_rows(s, 7.0)
            results = [filled, sparse.add(s, t), sparse.slice(s, [0, 1], [9, 2])]
            loss = sum(tf.reduce_sum(x.values**2) for x in results)
        return (
            (results, empty, tape.gradient(loss, values), sparse.add(s, t, 0.75)),
            (sparse.maximum(s, t), sparse.minimum(s, t), sparse.concat(-1, [s, t])),
            sparse.split(s, 3, axis=1),
            sparse.reduce_sum(s, 0, output_is_sparse=True),
            sparse.reduce_max(s, 1, keepdims=True, output_is_sparse=True),
        )

    harness.check(fn, INDICES, VALUES, compiles=False)


@pytest.mark.slow
@pytest.mark.parametrize("indices", [INDICES[::-1], INDICES + 1])
def test_bad_indices_are_an_error(indices):
    harness.check_raises(lambda i: sparse.to_dense(tensor(i, VALUES)), indices)


@harness.parametrize("a", [[[3, 1, 1], [4, 5, 6]], [["b", "a", "a"], ["", "c", "d"]]])
def test_sets(a):
    def fn(a):
        b = tf.stack([a[0, 1:], a[0, :2]])
        union = tf.sets.union(a, b)
        common = tf.sets.intersection(a, b)
        rest = tf.sets.difference(b, common, False), tf.sets.difference(union, common)
        return union, common, rest, tf.sets.size(union)

    harness.check(fn, a, compiles=isinstance(a[0][0], str))


@pytest.mark.slow
def test_a_difference_of_shapes_folds():
    def fn(x, weights):
        shape = tf.shape(x)[:, None]
        valid = tf.concat([shape, tf.ones_like(shape)], 1)
        invalid = tf.sets.difference(tf.shape(weights)[:, None], valid)
        return tf.zeros(tf.size(invalid.values))

    harness.check(fn, X, X[:, :1], batched=[0, 1])
    harness.check(fn, X, X[:1, :2], batched=[0])


def test_ragged_tensors():
    def fn(x, limits):
        r = tf.RaggedTensor.from_row_splits(x, [0, 2, 2, 3], validate=False)
        nested = tf.RaggedTensor.from_value_rowids(r, [0, 0, 2], 4, validate=False)
        return (
            (tf.ragged.range(limits), tf.ragged.range(2.0, [0.0, 3.0], -0.3)),
            (r.to_tensor(), r.to_tensor(x[0]), nested.to_tensor(shape=[2, None, 3, 4])),
            (tf.gather(r, [[2, 0], [1, 0]]), tf.gather(nested, limits)),
            nested.to_sparse(),
        )

    harness.check(fn, X, np.int32([2, 0, 3]), compiles=False)
