"""With a seed, the candidate samplers give TensorFlow's very classes."""

import functools

import numpy as np

from tests.frontends.tensorflow import harness
from tests.frontends.tensorflow.harness import floats, ints, tf

UNIGRAM = functools.partial(
    tf.random.fixed_unigram_candidate_sampler,
    unigrams=list(range(1, 49)),
    num_reserved_ids=2,
    distortion=0.75,
)
SAMPLERS = [
    tf.random.log_uniform_candidate_sampler,
    tf.random.uniform_candidate_sampler,
    UNIGRAM,
]


@harness.parametrize(
    ("sampler", "unique"), [(s, unique) for s in SAMPLERS for unique in (True, False)]
)
def test_a_sampler(sampler, unique):
    def sample(true):
        return sampler(true, 2, 45, unique, 50, seed=3)

    harness.check_compiled(sample, ints(2, 50, 3, 2, dtype=np.int64), batched=[0])


def test_all_candidates():
    true = ints(0, 4, 3, 1, dtype=np.int64)
    harness.check(lambda x: tf.random.all_candidate_sampler(x, 1, 4, True), true)


def test_accidental_hits():
    true, sampled = np.int64([[1, 2], [5, 6], [3, 1]]), np.int64([1, 3, 1, 4])
    hits = functools.partial(tf.nn.compute_accidental_hits, num_true=2)
    harness.check(hits, true, sampled, batched=[0])


def test_the_gradient_of_a_sampled_softmax():
    def gradient(x, labels, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.nn.sampled_softmax_loss(
                weights, tf.zeros(9), labels, x, 4, 9, seed=1
            )
        return loss, tf.convert_to_tensor(tape.gradient(loss, weights))

    labels = ints(0, 9, 5, 1, dtype=np.int64)
    harness.check_compiled(gradient, floats(5, 3), labels, floats(9, 3), batched=[0, 1])
