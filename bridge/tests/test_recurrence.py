"""Keras's recurrent layers compile over `padded_batch`, whose lengths vary."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, run

layers = tf.keras.layers


def attention(x):
    states = layers.GRU(4, return_sequences=True)(x)
    attended = layers.MultiHeadAttention(2, 2)(states, states, use_causal_mask=True)
    return attended + layers.Attention()([states, x])


def client(rng, size):
    words = [rng.integers(1, 20, n) for n in rng.integers(2, 12, size)]
    data = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(words, tf.int32))
    return data.map(lambda sentence: (sentence[:-1], sentence[1:])).padded_batch(4)


@pytest.mark.parametrize(
    ("encode", "masks"),
    [
        (lambda x: layers.LSTM(4, return_sequences=True)(x), False),
        (
            lambda x: layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x),
            True,
        ),
        (attention, True),
    ],
)
def test_a_round_is_natives(compiled, native, encode, masks):
    rng = np.random.default_rng(0)
    cohort = [client(rng, size) for size in (9, 1, 6)]

    def model():
        words = tf.keras.Input([None], dtype=tf.int32)
        states = encode(layers.Embedding(20, 4, mask_zero=masks)(words))
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(
            tf.keras.Model(words, layers.Dense(20)(states)),
            loss,
            cohort[0].element_spec,
        )

    sgd = tff.learning.optimizers.build_sgdm(1.0)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, sgd)
    state = run(native, process.initialize)
    agree(compiled, native, process.next, state, cohort, tolerance=1e-5)
