"""A faster `harness.check`, for large graphs of rules that always work alike."""

import jax

from tests.tensorflow import harness

_FAST = "jax_disable_most_optimizations"


def check(fn, *args, batched=(), rtol=1e-5, atol=1e-6, reference=None, optimise=False):
    """Compiles once: with an unknown batch size, unless the batch is empty.

    `reference` is an equal function, for what TensorFlow cannot run on a CPU.
    `optimise` is for rules that must withstand XLA's changes to rounding.
    """
    leaf = harness.to_leaf(harness.to_proto(fn, args, batched))
    expected = harness.tensorflow_answer(reference or fn, args)
    before = jax.config.read(_FAST)
    jax.config.update(_FAST, not optimise)
    try:
        got = harness.compiled(leaf, args, [i for i in batched if len(args[i])])
    finally:
        jax.config.update(_FAST, before)
    harness.assert_same(got, expected, rtol, atol)
