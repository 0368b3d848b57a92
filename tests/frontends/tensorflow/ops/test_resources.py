import inspect

import numpy as np
import pytest

from tests.frontends.tensorflow import harness
from tff_xla._src.frontends.tensorflow import ops

tf = harness.tf
v1 = tf.compat.v1
X = harness.floats(3, 4)


def check(build, *args, compiles=True, runs=2):
    """Compares with a session, for a graph that has state to initialise.

    A second stepwise run shows that the first left no state behind.
    """
    args = list(map(harness.as_array, args))
    with tf.Graph().as_default() as graph:
        inputs = [v1.placeholder(tf.as_dtype(x.dtype), x.shape) for x in args]
        outputs = tf.nest.flatten(build(*inputs))
        start = tf.group(v1.global_variables_initializer(), v1.tables_initializer())
    given = dict(zip(inputs, args, strict=True))
    with v1.Session(graph=graph) as session:
        session.run(start, given)
        expected = list(map(harness.as_array, session.run(outputs, given)))
    local_comp = harness.load(
        harness.graph_to_proto(graph, inputs, outputs, start.name)
    )
    for run in [harness.stepwise] * runs + [harness.compiled] * compiles:
        harness.assert_same(run(local_comp, args), expected, rtol=1e-4)


def test_variables_through_control_flow():
    def build(x):
        total, steps = tf.Variable(x), tf.Variable(0)

        @tf.function
        def run():
            for row in tf.data.Dataset.from_tensor_slices(x):
                while steps.assign_add(1) % 3 > 0:
                    if row[0] > 0:
                        total.assign_sub(x * row)
            return total.read_value(), steps.read_value()

        return run()

    check(build, X)


@pytest.mark.slow
def test_partial_updates():
    def build(x, i):
        v = tf.Variable(x)

        @tf.function
        def run():
            v[i, 1:].assign(x[0, :3])
            v[::-2, ::2].assign(x[:2, :2])
            v.scatter_add(tf.IndexedSlices(x[:2], [i, i]))
            v.scatter_nd_update([[0, i]], [7.0])
            return v.sparse_read([i, 0]), v.gather_nd([[2, i]]), v.read_value()

        return run()

    check(build, X, np.int32(1))


OPTIMIZERS = ops.supported()["optimizers"]
SLOTS = {
    *("var", "accum", "accum_update", "linear", "m", "mg", "mom", "ms", "v", "vhat"),
    *("gradient_accumulator", "gradient_squared_accumulator"),
}
SPECIAL = {"lr_power": -0.5, "global_step": np.int64(2), "use_nesterov": True}


def apply_optimizer(op, x):
    sparse, args = "Sparse" in op, {}
    for i, (name, spec) in enumerate(
        inspect.signature(getattr(tf.raw_ops, op)).parameters.items()
    ):
        if name in SLOTS:
            args[name] = tf.Variable(x * x + 1 if name != "mg" else x / 9)
        elif name in ("grad", "delta"):
            args[name] = x[:2] if sparse else x
        elif name == "indices":
            args[name] = [2, 0]
        elif name in SPECIAL or spec.default is spec.empty:
            args[name] = SPECIAL.get(name, 0.05 * i)
    variables = {k: v for k, v in args.items() if k in SLOTS}
    args.update({k: v.handle for k, v in variables.items()})
    with tf.control_dependencies([getattr(tf.raw_ops, op)(**args)]):
        return [v.read_value() for v in variables.values()]


@harness.parametrize("op", OPTIMIZERS, quick=["ResourceApplyMomentum"])
def test_optimizers(op):
    check(lambda x: apply_optimizer(op, x), X, runs=1)


def static_table(keys, values, default):
    initializer = tf.lookup.KeyValueTensorInitializer(keys, values)
    return tf.lookup.StaticHashTable(initializer, default)


@pytest.mark.slow
def test_static_tables():
    check(static_lookup([7, -2, 4], [1.0, 2.0, 3.0], -1.0), np.int32([[4, 5], [-9, 7]]))
    check(static_lookup(["a", "b"], [1, 2], 0), ["b", "c"])
    check(static_lookup([1, 2], ["a", "b"], "?"), np.int32(2), compiles=False)


def static_lookup(*contents):
    return lambda keys: static_table(*contents).lookup(keys)


def test_mutable_table():
    def build(keys):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)

        @tf.function
        def run():
            table.insert(keys, [1.0, 2.0, 3.0])
            table.remove(keys[1:2])
            return table.lookup(keys), table.size()

        return run()

    check(build, np.int64([5, 6, 5]), compiles=False)


def test_queue():
    def build(x):
        queue = tf.queue.FIFOQueue(5, [tf.float32], [[4]])
        with tf.control_dependencies([queue.enqueue_many([x])]):
            first = queue.dequeue()
        with tf.control_dependencies([first]):
            return first, queue.size()

    check(build, X, compiles=False)
