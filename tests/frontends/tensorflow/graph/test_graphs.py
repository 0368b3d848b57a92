"""Whole graphs: constants, refusals, broken input, and the documentation."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.frontends.tensorflow import harness
from tff_xla._src.frontends import tensorflow as front_end
from tff_xla._src.frontends.tensorflow import listing
from tff_xla._src.frontends.tensorflow.graph import op_registry

tf = harness.tf
X = harness.floats(3)


def test_constants_of_every_dtype():
    kinds = [np.dtype(code) for code in "?bBhHiIlLefdFD"] + [np.dtype(jnp.bfloat16)]

    def fn():
        numbers = [
            tf.constant(value, shape=shape)
            for kind in kinds
            for value, shape in [
                (np.array(3).astype(kind), [2, 2]),
                (np.arange(3).astype(kind), None),
                (np.zeros(0, kind), None),
            ]
        ]
        return numbers, tf.constant(2**64 - 1, tf.uint64), tf.constant([b"\xff\0", b""])

    harness.check(fn)


def test_only_live_ops_are_unsupported():
    def fn(x):
        tf.raw_ops.DecodeBmp(contents="unused")
        read = lambda: tf.strings.length(tf.io.read_file("file"))  # noqa: E731
        return tf.cond(x[0] > 0, read, lambda: tf.numpy_function(len, [x], tf.int32))

    local_comp = front_end.from_proto(harness.to_proto(fn, [X]))
    assert local_comp.unsupported == {"PyFunc", "ReadFile"}


def edited(edit):
    """Returns the computation of `-(x + 1)`, after `edit(nodes)`."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [3])
        y = tf.negative(tf.add(x, tf.constant(X, name="c"), name="sum"), name="y")
    proto = harness.graph_to_proto(graph, [x], [y])
    graph_def = graph.as_graph_def()
    edit({node.name: node for node in graph_def.node})
    proto.tensorflow.graph_def.Pack(graph_def)
    return proto


def resize_constant(size):
    def edit(nodes):
        nodes["c"].attr["value"].tensor.tensor_shape.dim[0].size = size

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda nodes: nodes["sum"].input.append("^y"), "cycle"),
        (lambda nodes: nodes["sum"].input.append("^gone"), "lacks the node `gone`"),
        (resize_constant(4), "corrupt"),
        (resize_constant(2**50), "limit is 4 GiB"),
    ],
)
def test_broken_graphs(edit, message):
    with pytest.raises(ValueError, match=message):
        harness.stepwise(front_end.from_proto(edited(edit)), [X])


@pytest.mark.slow
def test_a_chain_deeper_than_the_python_stack():
    def fn(x):
        for _ in range(1200):
            x = tf.identity(x)
        return x

    np.testing.assert_array_equal(
        harness.stepwise(harness.load(harness.to_proto(fn, [X])), [X])[0], X
    )


def test_a_counted_loop_can_be_differentiated():
    def fn(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * x), (0, x))[1]

    local_comp = harness.load(harness.to_proto(fn, [X]))
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(lambda x: local_comp.function([x])[0].sum()))(X)
    np.testing.assert_allclose(gradient, 4 * X**3, rtol=1e-5)


def test_an_op_has_one_rule():
    with pytest.raises(ValueError, match="already has a rule"):
        op_registry.rule("Const")(lambda node: None)


def test_the_documented_ops_are_the_registered_ones():
    text = (pathlib.Path(__file__).parents[4] / "docs/ops.md").read_text()
    assert text == listing.updated(text), "Run `make ops-table`."
