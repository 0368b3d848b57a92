"""The Fashion-MNIST rows of NIID-Bench, beside Flower's `baselines/niid_bench`.

Li et al., "Federated Learning on Non-IID Data Silos: An Experimental Study", 2022. Ten
clients all train for ten epochs in each of 50 rounds. A cell is the best test accuracy
of any round. The settings are Flower's, and so are the forms that SCAFFOLD and FedNova
take under momentum.
"""

import argparse
import functools
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
from flax import linen as nn

import mnist
import tff_xla
from tff_xla import learning

CLIENTS, RATE, MOMENTUM = 10, 0.01, 0.9
SGD = optax.chain(optax.add_decayed_weights(1e-5), optax.sgd(RATE, MOMENTUM))


def loss(layers: Any, batch: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
    x, y = batch[0].reshape(-1, 28, 28, 1), batch[1]
    for kernel, bias in layers[:2]:
        x = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = nn.max_pool(nn.relu(x + bias), (2, 2), (2, 2))
    x = x.reshape(-1, 256)
    for kernel, bias in layers[2:4]:
        x = nn.relu(x @ kernel + bias)
    logits = x @ layers[4][0] + layers[4][1]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return losses, {"accuracy": logits.argmax(-1) == y}


def lenet(seed: int) -> learning.Model:
    """Makes the paper's network, with the distribution of PyTorch's first weights."""
    rng, layers = np.random.default_rng(seed), []
    for shape in (5, 5, 1, 6), (5, 5, 6, 16), (256, 120), (120, 84), (84, 10):
        bound = np.prod(shape[:-1]) ** -0.5
        layers.append([rng.uniform(-bound, bound, x) for x in (shape, shape[-1])])
    return learning.Model(loss, layers, (np.zeros((1, 784)), [0]))


def scaffold(model: learning.Model, **options: Any) -> learning.Process:
    """Unlike in `learning.scaffold`, the correction goes around the momentum."""

    def client_step(client: learning.Client) -> learning.Report:
        drift = optax.tree.sub(client.shared, client.state)
        correct = optax.stateless(lambda x, _: optax.tree.add_scale(x, -RATE, drift))
        report = client.train(optax.chain(SGD, correct))
        slope = optax.tree.scale(1 / (RATE * report.steps), report.update)
        change = optax.tree.sub(slope, client.shared)
        extra = optax.tree.scale(report.weight, change), report.weight
        return report._replace(state=optax.tree.add(client.state, change), extra=extra)

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        return update, optax.tree.add_scale(state.shared, 1 / extra[1], extra[0])

    zeros = optax.tree.zeros_like(model.params)
    return learning.algorithm(
        model, client_step, server_step, shared=zeros, client_state=zeros, **options
    )


def fed_nova(model: learning.Model, **options: Any) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        report = client.train(SGD)
        # How often its gradients count in all, under momentum (Wang et al., 2020).
        lag = MOMENTUM * (1 - MOMENTUM**report.steps) / (1 - MOMENTUM)
        steps = (report.steps - lag) / (1 - MOMENTUM)
        extra = report.weight * steps, report.weight
        per_step = optax.tree.scale(1 / steps, report.update)
        return report._replace(update=per_step, extra=extra)

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        return optax.tree.scale(extra[0] / extra[1], update), None

    return learning.algorithm(model, client_step, server_step, **options)


ALGORITHMS: dict[str, Callable[..., learning.Process]] = {
    "FedAvg": functools.partial(learning.fed_avg, client_optimizer=SGD),
    "SCAFFOLD": scaffold,
    "FedProx": functools.partial(learning.fed_prox, client_optimizer=SGD, mu=0.01),
    "FedNova": fed_nova,
}
PARTITIONS: dict[str, Callable[..., Any]] = {
    "iid": lambda y, seed: learning.split_iid(len(y), CLIENTS, seed=seed),
    "dirichlet": functools.partial(
        learning.split_dirichlet,
        num_clients=CLIENTS,
        alpha=0.5,
        min_size=10,
        balanced=True,
    ),
    **{
        f"classes-{count}": functools.partial(
            learning.split_classes, num_clients=CLIENTS, classes_per_client=count
        )
        for count in (1, 2, 3)
    },
}
# From the README of Flower's baseline, by Aashish Kolluri.
PUBLISHED = pd.DataFrame(
    [
        ["89.23 ± 0.45", "89.33 ± 0.27", "89.42 ± 0.09", "89.36 ± 0.09"],
        ["88.09 ± 0.29", "88.44 ± 0.25", "88.15 ± 0.42", "88.22 ± 0.12"],
        ["28.39 ± 17.09", "10.00 ± 0.00", "32.65 ± 6.68", "16.86 ± 9.30"],
        ["78.10 ± 2.51", "33.80 ± 41.22", "78.05 ± 0.99", "71.67 ± 2.34"],
        ["82.43 ± 1.52", "80.32 ± 5.03", "82.99 ± 0.48", "81.97 ± 1.34"],
    ],
    index=[*PARTITIONS],
    columns=[*ALGORITHMS],
)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path",
        type=pathlib.Path,
        nargs="?",
        default="/usr/share/datasets/fashion-mnist",
        help="the four IDX files' folder; by default Debian's dataset-fashion-mnist",
    )
    parser.add_argument(
        "--partitions", nargs="+", choices=PARTITIONS, default=PARTITIONS
    )
    parser.add_argument(
        "--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoints", help="a folder, from which the runs resume")
    args = parser.parse_args(arguments)
    tff_xla.set_sync_local_xla_execution_context()

    began = time.perf_counter(), time.process_time()
    (x, y), held_out = mnist.read(args.path)
    test = learning.population(held_out, learning.split_iid(len(held_out[1]), CLIENTS))
    evaluation = learning.Evaluation(lenet(0), batch_size=250)
    frame = learning.sweep(
        lambda algorithm, seed: algorithm(
            lenet(seed), batch_size=64, epochs=args.epochs
        ),
        lambda partition, seed: learning.population((x, y), partition(y, seed=seed)),
        {
            "partition": {name: PARTITIONS[name] for name in args.partitions},
            "algorithm": {name: ALGORITHMS[name] for name in args.algorithms},
        },
        seeds=args.seeds,
        rounds=args.rounds,
        evaluate=lambda state: evaluation(state, test),
        evaluate_every=1,
        checkpoints=args.checkpoints,
        checkpoint_every=5,
    )
    frame["best"] = 100 * frame["eval_accuracy"]
    table = learning.sweep_table(frame, "best", take="max", format=".2f")
    print(table.assign(published=PUBLISHED.stack()).to_string())
    wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
    print(f"This call took {wall / 60:.1f} minutes, and {cpu / 60:.1f} of CPU time.")


if __name__ == "__main__":
    main()
