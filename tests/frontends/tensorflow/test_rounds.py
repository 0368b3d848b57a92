"""TensorFlow graphs in whole programs, where devices and chunks come into play."""

import federated_language as fl
import numpy as np
import pytest

import tff_xla
from tests.frontends.tensorflow import harness

tf = harness.tf
graphs = pytest.importorskip("tests.search.tensorflow_programs.graphs")
VECTOR = fl.TensorType(np.int32, [None])
CLIENTS = [np.int32(x) for x in ([3, 1, 4], [1], [5, 9], [2, 6, 5, 3, 5])] * 5


def modular_clip(x):
    x = tf.cast(x, tf.float32) * 10 - 35
    return tf.cast(x - 15 * tf.floor(x / 15 - (-5 / 15)), tf.int32)


FUNCTIONS = {
    "random": lambda x: tf.random.stateless_uniform(tf.shape(x), [x[0], 1]),
    "first row": lambda x: (
        tf.data.Dataset.from_tensor_slices(x).take(1).get_single_element()
    ),
    "modular clip": modular_clip,
    "backwards": lambda x: x[-2::-2],
}


@harness.parametrize("name", FUNCTIONS, quick=["modular clip"])
def test_a_chunk_on_each_device_agrees_with_tensorflow(name):
    local_comp = graphs.leaf(FUNCTIONS[name], VECTOR)
    program = fl.federated_computation(
        lambda x: fl.federated_map(local_comp, x), fl.FederatedType(VECTOR, fl.CLIENTS)
    )
    context = tff_xla.create_sync_local_xla_execution_context(chunk_size=2)
    with fl.framework.get_context_stack().install(context):
        got = list(map(np.asarray, program(CLIENTS)))
    want = [FUNCTIONS[name](tf.constant(x)).numpy() for x in CLIENTS]
    harness.assert_same(got, want, rtol=0, atol=0)
