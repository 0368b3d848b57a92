"""Detects data sets that give other examples each time they are read.

A `Population` reads its data once, which would freeze a random augmentation. Nothing
marks such a data set, so its first elements are read several times and compared.
"""

import itertools
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

import tff_xla
from tff_xla.learning._federated import PyTree

_HEAD = 16  # How many elements of a data set are compared.
_READS = 16  # In all, so that a few small data sets get more than two each.


def read(given: Any) -> tuple[tff_xla.Population, dict[Hashable, PyTree] | None]:
    """Returns the population, and its clients if each round must read them again."""
    if isinstance(given, tff_xla.Population):
        return given, None
    if hasattr(given, "shape"):  # An array or a table.
        return tff_xla.Population(given), None
    members: list[PyTree] = []

    def recorded() -> Iterator[PyTree]:
        for member in given:
            # An iterator may make arrays that would not all fit beside their copies.
            members.append(member if datasets_in(member) or kept else None)
            yield member

    kept = isinstance(given, list | tuple)
    if isinstance(given, Mapping):
        members += given.values()
    population = tff_xla.Population(given if isinstance(given, Mapping) else recorded())
    datasets = [part for member in members for part in datasets_in(member)]
    if not any_random(datasets):
        return population, None
    if any(m is None for m in members) or any(map(_is_exhausted, datasets)):
        warnings.warn(
            "Some clients' data sets are random, but others can be read only once. So "
            "all are read once, and every round has the same draws. Pass a list, with "
            "no iterators among the clients.",
            stacklevel=4,
        )
        return population, None
    by_id = dict(zip(population.ids, members, strict=True))
    return tff_xla.Population(dict.fromkeys(by_id, 0)), by_id  # Only its ids are used.


def datasets_in(client: PyTree) -> list[object]:
    """Lists the parts of a client's data that make their elements on demand."""
    parts = jax.tree.leaves(client, lambda node: not isinstance(node, tuple | dict))
    return [
        part
        for part in parts
        if not isinstance(part, list | str | bytes | Mapping)
        and not hasattr(part, "shape")
        and (hasattr(part, "__getitem__") or isinstance(part, Iterable))
    ]


def any_random(datasets: Sequence[object]) -> bool:
    """Tells whether the first elements of any of them change from read to read."""
    for dataset in datasets:
        first = _head(dataset)
        again = range(max(_READS // len(datasets), 1))
        if first and any(_head(dataset) != first for _ in again):
            return True
    return False


def _is_exhausted(dataset: object) -> bool:
    """Tells whether a data set that has been read could be read only once."""
    return isinstance(dataset, Iterator) or not (
        isinstance(dataset, Sized) or _head(dataset)
    )


def _head(dataset: Any) -> list[bytes | str]:
    if not isinstance(dataset, Iterable) and isinstance(dataset, Sized):
        dataset = map(dataset.__getitem__, range(len(dataset)))  # type: ignore[index]
    return [
        _contents(x)
        for element in itertools.islice(dataset, _HEAD)
        for x in jax.tree.leaves(element, lambda node: hasattr(node, "shape"))
    ]


def _contents(value: object) -> bytes | str:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # Ragged, or on another device.
        return repr(value)
    return repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
