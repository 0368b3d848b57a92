"""Leaves that are TensorFlow graphs, evaluated with JAX and without TensorFlow."""

from tff_xla._src.tensorflow import ops
from tff_xla._src.tensorflow.bindings import from_proto

supported_ops = ops.supported
