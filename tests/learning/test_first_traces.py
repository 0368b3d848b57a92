"""A model means what it meant when it was made, or says that it has changed."""

import copy
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.frontends import test_changes
from tests.frontends.test_changes import NAME, restored  # noqa: F401
from tff_xla import learning

CLIENTS = {"ann": [1.0, 3.0]}


def scaled_by_environment(w, x):
    return float(os.environ[NAME]) * (w - x) ** 2


def process_of(model):
    return learning.fed_sgd(model, optax.sgd(1.0), batch_size=2)


def loss_of(model):
    return float(learning.Evaluation(model)(model, CLIENTS)["loss"])


@pytest.mark.parametrize(
    "way", ["environment variable", "import in the function", "object of a library"]
)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_models_made_in_a_loop_over_a_setting(way, wrap):
    scale, set_rate = test_changes.WAYS[way]()
    scale, models = wrap(scale), []
    for rate in 1.0, 2.0:
        set_rate(rate)
        models.append(learning.Model(lambda w, x: scale((w - x) ** 2), 0.0, [0.0]))
    for build in learning.Evaluation, process_of:
        with pytest.raises(ValueError, match="changed since the model was made"):
            build(models[0])
    assert loss_of(models[1]) == 10


@pytest.mark.parametrize("mode", [False, True])
def test_a_change_counts_in_the_mode_that_reads_it(mode):
    def loss(w, x, training):
        return scaled_by_environment(w, x) if training == mode else (w - x) ** 2

    model = learning.Model(loss, 0.0, [0.0])
    os.environ[NAME] = "2"
    builds = [learning.Evaluation, process_of]
    builds[not mode](model)
    with pytest.raises(ValueError, match="The loss has changed"):
        builds[mode](model)


def test_an_evaluation_does_not_read_a_change_at_a_later_call():
    os.environ[NAME] = "1"
    evaluation = learning.Evaluation(learning.Model(scaled_by_environment, 0.0, [0.0]))
    os.environ[NAME] = "2"
    assert evaluation(0.0, CLIENTS)["loss"] == 5
    for method in evaluation.per_client, evaluation.per_example:
        with pytest.raises(ValueError, match="The loss has changed"):
            method(0.0, CLIENTS)
    os.environ[NAME] = "1"
    assert list(evaluation.per_example(0.0, CLIENTS)["loss"]) == [1, 9]


def test_personalize_does_not_read_a_change():
    model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
    os.environ[NAME] = "1"
    tuning = learning.Evaluation(
        model, personalize=lambda c: c.train(optax.sgd(float(os.environ[NAME])))
    )
    os.environ[NAME] = "0"
    with pytest.raises(ValueError, match="`personalize` has changed"):
        tuning(model, CLIENTS, train=CLIENTS)
    os.environ[NAME] = "1"
    assert tuning(model, CLIENTS, train=CLIENTS)["loss"] == 0.5


def test_other_weights_and_settings_of_jax_are_no_change():
    model = learning.Model(lambda w, x: (x[:, None] @ w).sum(1), np.ones((1, 1)), [0.0])
    model.params = jnp.ones((1, 3))
    with jax.default_matmul_precision("highest"), jax.enable_x64(True):
        assert loss_of(model) == 6


def test_a_loss_may_use_an_attribute_that_is_set_after_the_model():
    class Task:
        def __init__(self):
            self.model = learning.Model(self.loss, 0.0, [0.0])
            self.scale = 2

        def loss(self, w, x):
            return self.scale * x

    assert loss_of(Task().model) == 4


@pytest.mark.parametrize(
    "again", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_model_notices_a_change(again):
    os.environ[NAME] = "1"
    model = again(learning.Model(scaled_by_environment, 0.0, [0.0]))
    assert loss_of(model) == 5
    os.environ[NAME] = "2"
    with pytest.raises(ValueError, match="The loss has changed"):
        learning.Evaluation(model)
