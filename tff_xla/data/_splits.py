"""Splits a population into a training part and a test part."""

from typing import Literal

import numpy as np

from tff_xla import Population
from tff_xla.data import _schemas


def train_test_split(
    population: Population,
    test: float = 0.2,
    *,
    by: Literal["example", "client", "time"] = "example",
    seed: int = 0,
) -> tuple[Population, Population]:
    """Holds out some examples of each client, or some whole clients.

    Args:
        population: The clients. One that loads its clients on demand gives two such.
        test: The share to hold out, between 0 and 1. It is rounded to whole examples
            or clients, and leaves each client at least one example to train on.
        by: With `"example"` both parts have all the clients, which is how to measure
            personalisation. With `"client"` the test part has clients of its own.
            With `"time"` it has each client's last examples, in the order in which
            the client holds them, so sort them by time first.
        seed: It decides what is held out, unless that is by time.

    Returns:
        The training part and the test part. Both keep the order of the examples.

    Examples:
        >>> clients = tff_xla.Population({"ann": np.arange(8), "bob": np.arange(4)})
        >>> train, test = data.train_test_split(clients, 0.25)
        >>> [len(test.client(name)) for name in test.ids]
        [2, 1]
    """
    if not 0 < test < 1 or by not in ("example", "client", "time"):
        raise ValueError(
            f'Expected 0 < `test` < 1 and `by` of "example", "client" or "time", '
            f"got {test!r} and {by!r}."
        )

    def held_out(count: int, stream: int) -> np.ndarray:
        rng = np.random.default_rng([seed, stream])
        ranks = np.arange(count)[::-1] if by == "time" else rng.permutation(count)
        return ranks < min(int(count * test + 0.5), count - 1)

    def part(is_test: bool) -> Population:
        def pick(count: int, stream: int) -> np.ndarray:
            return np.flatnonzero(held_out(count, stream) == is_test)

        store, count = population._store, len(population)
        if by == "client":
            taken = store.take(pick(count, 0).tolist())
        else:
            taken = store.take(range(count), lambda i, length: pick(length, i + 1))
        return Population._of(taken, _schemas.of(population))

    return part(False), part(True)
