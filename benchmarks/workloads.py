"""The FedAvg workloads. They need only NumPy, so they load in any environment.

One round: sample a fresh cohort, run one epoch of SGD on each client (the last batch
is short), and move the model by the example-weighted mean of the clients' changes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE = 0.02
HEADS = 4  # Of the transformer's attention.

Examples = tuple[np.ndarray, np.ndarray]
Shape = tuple[int, ...]
# From weights and a cohort's ids to weights, or to an `Outcome`.
Round = Callable[[Any, np.ndarray], Any]


class Outcome(NamedTuple):
    weights: list[Any]
    loss: float  # The mean over the cohort's examples.


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model's weights, and a population to train them on."""

    name: str
    features: Shape
    classes: int
    weight_shapes: tuple[Shape, ...]
    population: int
    cohort: int
    median_examples: int
    batch: int
    learning_rate: float = dataclasses.field(default=LEARNING_RATE, kw_only=True)
    # How far two systems' weights may differ, as a part of their change in training.
    tolerance: float = dataclasses.field(default=0.01, kw_only=True)

    def scaled(self, factor: float) -> "Workload":
        """Returns the workload with `factor` times the cohort and the population."""
        population, cohort = (
            max(1, round(n * factor)) for n in (self.population, self.cohort)
        )
        return dataclasses.replace(self, population=population, cohort=cohort)

    def weights(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [
            (rng.normal(size=s) * (len(s) > 1) / np.sqrt(np.prod(s[:-1]))).astype(
                np.float32
            )
            for s in self.weight_shapes
        ]

    def clients(self) -> list[Examples]:
        return list(self.each_client())

    def each_client(self) -> Iterator[Examples]:
        rng = np.random.default_rng(1)
        return (self._examples(rng, n) for n in self._sizes(rng))

    def sizes(self) -> np.ndarray:
        """Returns each client's number of examples: log-normal, as in real data."""
        return self._sizes(np.random.default_rng(1))

    def batches(self, client: Examples) -> list[Examples]:
        x, y = client
        starts = range(0, len(y), self.batch)
        return [(x[i : i + self.batch], y[i : i + self.batch]) for i in starts]

    def padded_clients(self) -> list[list[np.ndarray]]:
        """Returns each client's x, y and mask, with a leading axis of full batches."""

        def padded(a: np.ndarray) -> np.ndarray:
            a = np.pad(a, [(0, -len(a) % self.batch)] + [(0, 0)] * (a.ndim - 1))
            return a.reshape(-1, self.batch, *a.shape[1:])

        return [
            [padded(x), padded(y), padded(np.ones(len(y), np.float32))]
            for x, y in self.each_client()
        ]

    def cohort_ids(self, round_number: int) -> np.ndarray:
        rng = np.random.default_rng(round_number)
        return rng.choice(self.population, self.cohort, replace=False)

    def data_bytes(self) -> int:
        example = self._examples(np.random.default_rng(0), 1)
        return int(self.sizes().sum()) * sum(part.nbytes for part in example)

    def example_flops(self) -> int:
        """Returns the operations in the matrix products of training on one example.

        The model is dense layers, after two convolutions if the features are images.
        """
        kernels = self.weight_shapes[::2]
        products = [
            math.prod(s) * ((self.features[0] - 2 * i) ** 2 if len(s) == 4 else 1)
            for i, s in enumerate(kernels, 1)
        ]
        # A product forward and two backward, but the data need no gradient.
        return 2 * (3 * sum(products) - products[0])

    def _sizes(self, rng: np.random.Generator) -> np.ndarray:
        sizes = rng.lognormal(np.log(self.median_examples), 0.8, self.population)
        return np.maximum(1, sizes).astype(int)

    def _examples(self, rng: np.random.Generator, n: int) -> Examples:
        return (
            rng.normal(size=(n, *self.features)).astype(np.float32),
            rng.integers(self.classes, size=n).astype(np.int32),
        )


@dataclasses.dataclass(frozen=True)
class TextWorkload(Workload):
    """Predicts each next character, with a Flax model that has these weights' paths."""

    weight_names: tuple[str, ...]

    def weights(self) -> list[np.ndarray]:
        named = zip(self.weight_names, super().weights(), strict=True)
        return [w + np.float32(name.endswith("scale")) for name, w in named]

    def example_flops(self) -> int:
        (length,) = self.features
        products = 0
        for name, shape in zip(self.weight_names, self.weight_shapes, strict=True):
            products += math.prod(shape) * name.endswith("kernel")
            # Attention's scores, and its weighted sum of the values.
            products += 2 * length * shape[0] * name.endswith("qkv/kernel")
        return 6 * length * products

    def _examples(self, rng: np.random.Generator, n: int) -> Examples:
        steps = rng.integers(1, 4, (n, self.features[0] + 1))
        first = rng.integers(self.classes, size=(n, 1))
        text = ((first + steps.cumsum(1)) % self.classes).astype(np.int32)
        return text[:, :-1].copy(), text[:, 1:].copy()


class SqlWorkload(Workload):
    """Its clients are read from SQLite and shuffled, as in TFF's standard data sets."""


class CifarWorkload(Workload):
    """Its clients are of one size and its weights Glorot's, as in pfl-research."""

    def weights(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)

        def glorot(shape: Shape) -> np.ndarray:
            fans = math.prod(shape[:-2]) * sum(shape[-2:])
            return rng.uniform(-1, 1, shape) * math.sqrt(6 / fans) * (len(shape) > 1)

        return [glorot(shape).astype(np.float32) for shape in self.weight_shapes]

    def _sizes(self, rng: np.random.Generator) -> np.ndarray:
        return np.full(self.population, self.median_examples)

    def _examples(self, rng: np.random.Generator, n: int) -> Examples:
        return (
            rng.standard_normal((n, *self.features), np.float32),
            rng.integers(self.classes, size=n).astype(np.int32),
        )


_CHARACTERS, _LENGTH = 90, 64


def _text(name: str, shapes: dict[str, Shape]) -> TextWorkload:
    sizes = {"population": 160, "cohort": 16, "median_examples": 16, "batch": 8}
    return TextWorkload(
        name,
        (_LENGTH,),
        _CHARACTERS,
        tuple(shapes.values()),
        weight_names=tuple(shapes),
        **sizes,
    )


def dense_shapes(path: str, inputs: int, outputs: int) -> dict[str, Shape]:
    return {f"{path}/kernel": (inputs, outputs), f"{path}/bias": (outputs,)}


def _lstm(embedding: int, hidden: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {"embed/embedding": (_CHARACTERS, embedding)}
    for gate in "ifgo":
        shapes[f"cell/i{gate}/kernel"] = (embedding, hidden)
        shapes |= dense_shapes(f"cell/h{gate}", hidden, hidden)
    return shapes | dense_shapes("head", hidden, _CHARACTERS)


def _transformer(width: int, blocks: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {
        "embed/embedding": (_CHARACTERS, width),
        "position/embedding": (_LENGTH, width),
    }
    for i in range(blocks):
        for norm in ("norm1", "norm2"):
            shapes |= {f"block{i}/{norm}/{p}": (width,) for p in ("scale", "bias")}
        shapes |= dense_shapes(f"block{i}/qkv", width, 3 * width)
        shapes |= dense_shapes(f"block{i}/out", width, width)
        shapes |= dense_shapes(f"block{i}/up", width, 4 * width)
        shapes |= dense_shapes(f"block{i}/down", 4 * width, width)
    return shapes | dense_shapes("head", width, _CHARACTERS)


def _cnn(side: int, channels: int, classes: int) -> tuple[Shape, ...]:
    pooled = 64 * ((side - 4) // 2) ** 2
    kernels = [(3, 3, channels, 32), (3, 3, 32, 64), (pooled, 128), (128, classes)]
    return tuple(shape for kernel in kernels for shape in (kernel, kernel[-1:]))


_MLP = ((784, 200), (200,), (200, 200), (200,), (200, 10), (10,))
_CNN = _cnn(side=28, channels=1, classes=62)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("logreg", (60,), 10, ((60, 10), (10,)), 5000, 1000, 30, 10),
        Workload("mlp", (784,), 10, _MLP, 500, 100, 75, 20),
        Workload("cnn", (28, 28, 1), 62, _CNN, 100, 10, 75, 20),
        _text("lstm", _lstm(embedding=16, hidden=128)),
        _text("transformer", _transformer(width=64, blocks=2)),
    )
}
OVER_SQL = SqlWorkload(**vars(WORKLOADS["mlp"]) | {"name": "mlp-sql"})
# pfl-research's benchmarks/image_classification/configs/baseline.yaml. Its dropout is
# left out, since the systems' weights could not be compared with it.
CIFAR10 = CifarWorkload(
    "cifar10",
    (32, 32, 3),
    10,
    _cnn(side=32, channels=3, classes=10),
    population=1000,
    cohort=50,
    median_examples=50,
    batch=10,
    learning_rate=0.1,
)
