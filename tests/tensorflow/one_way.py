"""Checks that run a graph in one way, for those that take long to compile thrice."""

from tests.tensorflow import harness


def _prepare(fn, args, batched=()):
    args = list(map(harness.as_array, args))
    leaf = harness.to_leaf(harness.to_proto(fn, args, batched))
    return leaf, args, harness.tensorflow_answer(fn, args)


def compiled(fn, *args, batched=(), **tolerances):
    """Asserts that the compiled graph, padded if `batched`, agrees with TensorFlow."""
    leaf, args, expected = _prepare(fn, args, batched)
    harness.assert_same(harness.compiled(leaf, args, batched), expected, **tolerances)


def stepwise(fn, *args):
    """Asserts that the graph, run on concrete values, agrees with TensorFlow."""
    leaf, args, expected = _prepare(fn, args)
    harness.assert_same(harness.stepwise(leaf, args), expected)
