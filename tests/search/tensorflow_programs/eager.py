"""What the programs' oracles and leaves run on. Nothing here uses `tff_xla`."""

import federated_language as fl
import numpy as np
import tensorflow as tf

tf.config.set_visible_devices([], "GPU")
# A dataset's functions are graphs even here, and Grappler would regroup their sums.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


def run(fn, *args):
    """Calls a leaf's function, and returns NumPy values."""
    result = tf.autograph.experimental.do_not_convert(fn)(*args)
    return tf.nest.map_structure(lambda x: x.numpy(), result)


def value(given, spec):
    """Returns an argument as a leaf sees it."""
    if isinstance(spec, fl.StructType):
        return {name: value(given[name], member) for name, member in spec.items()}
    if not isinstance(spec, fl.SequenceType):
        return tf.constant(np.asarray(given, spec.dtype))
    if not spec.element.shape:
        return tf.data.Dataset.from_tensor_slices(np.int32(given))
    rows = tf.RaggedTensor.from_row_lengths(
        np.int32([x for row in given for x in row]), np.int64(list(map(len, given)))
    )
    return tf.data.Dataset.range(len(given)).map(lambda i: rows[i])


def digest(x):
    """An int32 that depends on each element, to its last bit, and on its place."""
    x = tf.reshape(x, [-1])
    if x.dtype.is_floating:  # TensorFlow defines neither a NaN's bits nor max(0, -0).
        bits = tf.bitcast(tf.where(tf.abs(x) > 0, x, 0.0), tf.int32)
        x = bits + ints(tf.math.is_nan(x))
    return tf.reduce_sum((ints(x) + 1) * (2 * tf.range(tf.size(x)) + 1))


def head(x):
    """The first six elements, and zeros if there are fewer."""
    x = tf.pad(tf.reshape(x, [-1]), [[0, 1]])
    return tf.gather(x, tf.minimum(tf.range(6), tf.size(x) - 1))


def ints(x):
    return tf.cast(x, tf.int32)


def longs(x):
    return tf.cast(x, tf.int64)


def floats(x):
    return tf.cast(x, tf.float32)


def gradient(fn, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reshape(fn(x), [-1])
        loss = tf.reduce_sum(y * floats(tf.range(tf.size(y)) % 3 + 1))
    return tf.convert_to_tensor(tape.gradient(loss, x, unconnected_gradients="zero"))
