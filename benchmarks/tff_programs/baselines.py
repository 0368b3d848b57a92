"""FedAvg on the tasks of `tff.simulation.baselines`, at their default sizes."""

from __future__ import annotations

import pathlib
from typing import Any

import tensorflow_federated as tff
from tensorflow_federated.python.simulation.baselines.cifar100 import (
    image_classification_tasks,
)
from tensorflow_federated.python.simulation.baselines.emnist import (
    autoencoder_tasks,
    char_recognition_tasks,
    emnist_preprocessing,
)
from tensorflow_federated.python.simulation.baselines.shakespeare import (
    char_prediction_tasks,
)
from tensorflow_federated.python.simulation.baselines.stackoverflow import (
    tag_prediction_tasks,
    word_prediction_tasks,
)

from benchmarks.tff_programs import databases
from benchmarks.tff_programs.program import Program, of_process


def _epoch(batch_size: int) -> Any:
    return tff.simulation.baselines.ClientSpec(num_epochs=1, batch_size=batch_size)


def fed_avg(task: Any, rate: float, aggregator: Any = None, **options: Any) -> Program:
    process = tff.learning.algorithms.build_weighted_fed_avg(
        task.model_fn,
        tff.learning.optimizers.build_sgdm(rate),
        model_aggregator=aggregator,
    )
    return of_process(process, clients_of(task), **options)


def clients_of(task: Any) -> Any:
    data = task.datasets.train_data.preprocess(task.datasets.train_preprocess_fn)
    return data.create_tf_dataset_for_client


def emnist_task(folder: pathlib.Path, model: str) -> Any:
    data = databases.emnist(folder)
    # Without `debug_seed` batches come in any order, and answers cannot be compared.
    return char_recognition_tasks.create_character_recognition_task_from_datasets(
        _epoch(20), None, model, False, data, data, debug_seed=1
    )


def emnist_cnn(folder: pathlib.Path) -> Program:
    # A ReLU or a maximum that rounds the other way changes a gradient by a step.
    return fed_avg(emnist_task(folder, "cnn"), 0.01, tolerance=2e-2)


def emnist_autoencoder(folder: pathlib.Path) -> Program:
    data = databases.emnist(folder)
    create = autoencoder_tasks.create_autoencoder_task_from_datasets
    batches = emnist_preprocessing.create_preprocess_fn(
        _epoch(20), "autoencoder", debug_seed=1
    )
    datasets = tff.simulation.baselines.BaselineTaskDatasets(data, data, None, batches)
    model_fn = create(_epoch(20), None, data, data).model_fn
    return fed_avg(tff.simulation.baselines.BaselineTask(datasets, model_fn), 10.0)


def shakespeare(folder: pathlib.Path) -> Program:
    data = databases.shakespeare(folder)
    create = char_prediction_tasks.create_character_prediction_task_from_datasets
    return fed_avg(create(_epoch(4), None, 80, data, data), 1.0, cohort=5)


def stackoverflow_words(folder: pathlib.Path) -> Program:
    data = databases.stackoverflow(folder)
    create = word_prediction_tasks.create_word_prediction_task_from_datasets
    task = create(_epoch(16), None, 20, databases.WORDS, 1, data, data, data)
    return fed_avg(task, 0.3, cohort=5)


def stackoverflow_tags(folder: pathlib.Path) -> Program:
    data = databases.stackoverflow(folder)
    create = tag_prediction_tasks.create_tag_prediction_task_from_datasets
    task = create(_epoch(20), None, databases.WORDS, databases.TAGS, data, data, data)
    return fed_avg(task, 1.0)


def cifar100_resnet(folder: pathlib.Path) -> Program:
    data = databases.cifar100(folder)
    create = image_classification_tasks.create_image_classification_task_with_datasets
    task = create(_epoch(20), None, "resnet18", 24, 24, False, data, data)
    return fed_avg(task, 0.001, cohort=3, tolerance=2e-2)


PROGRAMS = [
    emnist_cnn,
    emnist_autoencoder,
    shakespeare,
    stackoverflow_words,
    stackoverflow_tags,
    cifar100_resnet,
]
