"""Makes a computation of a TensorFlow function, as TFF does."""

import federated_language as fl
import tensorflow as tf
from federated_language.proto import computation_pb2

from tests.frontends.tensorflow import harness


def leaf(fn, *specs):
    """`fn` takes tensors, datasets and dicts, and returns a tensor or a list."""
    parameter = fl.to_type(specs if len(specs) > 1 else specs[0])
    body = computation_pb2.TensorFlow()
    with tf.Graph().as_default() as graph:
        given = _placeholders(parameter, body.parameter)
        traced = tf.function(fn, autograph=False)
        result = _bind(traced(*given) if len(specs) > 1 else traced(given), body.result)
    body.graph_def.Pack(harness.without_defaults(graph))
    signature = fl.FunctionType(parameter, result).to_proto()
    proto = computation_pb2.Computation(type=signature, tensorflow=body)
    return fl.framework.ConcreteComputation.from_proto(proto)


def _placeholders(spec, binding):
    if isinstance(spec, fl.StructType):
        made = [_placeholders(x, binding.struct.element.add()) for x in spec]
        names = [name for name, _ in spec.items()]
        return dict(zip(names, made, strict=True)) if all(names) else made
    if isinstance(spec, fl.SequenceType):
        variant = tf.compat.v1.placeholder(tf.variant, [])
        binding.sequence.variant_tensor_name = variant.name
        element = tf.TensorSpec(spec.element.shape, spec.element.dtype)
        return tf.data.experimental.from_variant(variant, element)
    tensor = tf.compat.v1.placeholder(spec.dtype, spec.shape)
    binding.tensor.tensor_name = tensor.name
    return tensor


def _bind(value, binding):
    """Returns the type of a result."""
    if isinstance(value, list):
        return fl.StructType([_bind(x, binding.struct.element.add()) for x in value])
    binding.tensor.tensor_name = value.name
    shape = None if value.shape.rank is None else value.shape.as_list()
    return fl.TensorType(value.dtype.as_numpy_dtype, shape)
