"""Times FedAvg on many kinds of layers, with the CPU kernels and without."""

import argparse
import dataclasses
import time
from collections.abc import Callable

import federated_language as fl
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from benchmarks import compiled
from benchmarks.models import cross_entropy
from benchmarks.workloads import Shape, Workload
from tff_xla._src.passes import kernels
from tff_xla._src.runtime.contexts.sync_context import SyncContext
from tff_xla._src.runtime.devices import meshes

_CLASSES = 10
Layers = Callable[[jax.Array], jax.Array]


def _lenet(x: jax.Array) -> jax.Array:
    for width in (6, 16):
        x = nn.avg_pool(nn.tanh(nn.Conv(width, (5, 5))(x)), (2, 2), (2, 2))
    return nn.tanh(nn.Dense(120)(x.reshape(x.shape[0], -1)))


def _normalized(x: jax.Array) -> jax.Array:
    for width, stride in ((24, 1), (48, 2), (48, 1)):
        x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
        x = nn.relu(jax.nn.standardize(x, (0, 1, 2)))
    return x.mean((1, 2))


def _grouped(x: jax.Array) -> jax.Array:
    x = nn.relu(nn.GroupNorm(8)(nn.Conv(32, (4, 4), 2)(x)))
    x = nn.silu(nn.Conv(64, (3, 3), kernel_dilation=2, feature_group_count=4)(x))
    return nn.Conv(128, (3, 3), 2, feature_group_count=64)(x).mean((1, 2))


class _Kernel(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("kernel", nn.initializers.normal(0.05), self.shape)


def _channels_first(x: jax.Array) -> jax.Array:
    for width in (32, 64):
        x = nn.relu(
            jax.lax.conv(x, _Kernel((width, x.shape[1], 5, 5))(), (1, 1), "SAME")
        )
        window = 1, 1, 2, 2
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
    x = x.reshape(x.shape[0], -1)
    return nn.relu(x @ _Kernel((100, x.shape[1]))().T)


def _decoder(x: jax.Array) -> jax.Array:
    x = nn.relu(nn.Conv(32, (3, 3), 2)(x))
    x = nn.relu(nn.ConvTranspose(16, (4, 4), (2, 2))(x))
    return nn.Conv(1, (3, 3))(x).reshape(x.shape[0], -1)


def _signal(x: jax.Array) -> jax.Array:
    for width in (40, 72):
        x = nn.max_pool(nn.relu(nn.Conv(width, (9,))(x)), (3,), (2,))
    return x.max(1)


def _gru(x: jax.Array) -> jax.Array:
    return nn.RNN(nn.GRUCell(96))(x)[:, -1]


def _dense(width: int, dtype: jax.typing.DTypeLike = np.float32) -> Layers:
    def layers(x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.gelu(nn.Dense(width, dtype=dtype)(x))
        return x

    return layers


# The layers, the shape of an example, the batch size, and the median of examples.
MODELS: dict[str, tuple[Layers, Shape, int, int]] = {
    "lenet": (_lenet, (28, 28, 1), 32, 60),
    "batch-norm": (_normalized, (16, 16, 3), 16, 30),
    "grouped": (_grouped, (24, 24, 3), 16, 30),
    "channels-first": (_channels_first, (3, 16, 16), 10, 25),
    "decoder": (_decoder, (20, 20, 1), 16, 30),
    "signal": (_signal, (100, 6), 12, 40),
    "gru": (_gru, (30, 20), 16, 40),
    "narrow": (_dense(48), (40,), 32, 1000),
    "wide": (_dense(2048), (2048,), 4, 6),
    "large-batch": (_dense(512), (512,), 256, 400),
    "bfloat16": (_dense(512, jnp.bfloat16), (512,), 32, 60),
}


class _Classifier(nn.Module):
    layers: Layers

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(_CLASSES)(self.layers(x))


def measure(name: str, rounds: int) -> np.ndarray:
    """Returns the seconds of each round, with the kernels and without, in turns."""
    layers, features, batch, median = MODELS[name]
    workload = Workload(name, features, _CLASSES, (), 24, 6, median, batch)
    devices, model = meshes.choose(None, None), _Classifier(layers)
    off = dataclasses.replace(devices.options, kernels=False)
    contexts = [
        SyncContext(0, d) for d in (devices, dataclasses.replace(devices, options=off))
    ]
    start = jax.jit(model.init)(jax.random.key(0), np.zeros((1, *features), np.float32))
    run = compiled.fed_avg(
        start, features, lambda w, x, y: cross_entropy(model.apply(w, x), y), rate=1e-3
    )
    population = tff_xla.Population(map(workload.batches, workload.each_client()))
    seconds, results = np.zeros((rounds + 1, 2)), [start, start]
    for number in range(rounds + 1):
        cohort = population[workload.cohort_ids(number)]
        for i in (number % 2, 1 - number % 2):
            with fl.framework.get_context_stack().install(contexts[i]):
                began = time.perf_counter()
                results[i] = jax.block_until_ready(run(start, cohort))
                seconds[number, i] = time.perf_counter() - began
    got, want, first = (
        np.concatenate(list(map(np.ravel, jax.tree.leaves(x))))
        for x in (*results, start)
    )
    if not np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want - first):
        raise SystemExit(f"The weights of {name} disagree.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=20, help="after the first")
    args = parser.parse_args()
    print(kernels.status().text)
    print(
        "| Model | First round, with and without | Later rounds | Time over without |"
    )
    print("| --- | --- | --- | --- |")
    for name in args.models:
        first, *later = measure(name, args.rounds)
        on, off = np.transpose(later)
        low, ratio, high = np.percentile(on / off, [25, 50, 75])
        times = f"{first[0]:.1f} s, {first[1]:.1f} s | {np.median(on) * 1e3:.1f} ms"
        print(
            f"| `{name}` | {times} | {ratio:.2f} ({low:.2f} to {high:.2f}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
