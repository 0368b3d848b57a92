"""Splits a population into a training part and a test part."""

from collections.abc import Hashable, Mapping
from typing import Literal

import jax
import numpy as np

from tff_xla import Population
from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import random_data
from tff_xla.data import _randomness, _schemas


def train_test_split(
    population: Population,
    test: float = 0.2,
    *,
    by: Literal["example", "client"] = "example",
    seed: int = 0,
) -> tuple[Population, Population]:
    """Holds out some examples of each client, or some whole clients, at random.

    Args:
        population: The clients. One that loads its clients on demand gives two such.
        test: The share to hold out, between 0 and 1. It is rounded to whole examples
            or clients, and leaves each client at least one example to train on.
        by: With `"example"` both parts have all the clients, which is how to measure
            personalisation. With `"client"` the test part has clients of its own.
        seed: It decides what is held out.

    Returns:
        The training part and the test part. Both keep the order of the examples.

    Examples:
        >>> clients = tff_xla.Population({"ann": np.arange(8), "bob": np.arange(4)})
        >>> train, test = data.train_test_split(clients, 0.25)
        >>> [len(test.client(name)) for name in test.ids]
        [2, 1]
    """
    if not 0 < test < 1 or by not in ("example", "client"):
        raise ValueError(
            f'Expected 0 < `test` < 1 and `by` of "example" or "client", '
            f"got {test!r} and {by!r}."
        )
    places = {client: i for i, client in enumerate(population.ids)}

    by_column = getattr(population._data, "by_column", False)
    are_examples = (
        by == "example"
        and not by_column
        and population._load is None
        and _are_tuples_of_examples(population)
    )

    def held_out(count: int, stream: int) -> np.ndarray:
        ranks = np.random.default_rng([seed, stream]).permutation(count)
        return ranks < min(int(count * test + 0.5), count - 1)

    def part(is_test: bool) -> Population:
        def load(client: Hashable) -> PyTree:
            whole = population._kept(places[client])
            if by == "client":
                return whole.client if isinstance(whole, random_data.Source) else whole
            if isinstance(whole, random_data.Source):
                whole = _randomness.fixed_examples(client, whole)
            whole = list(whole) if are_examples else whole
            return _rows(
                whole,
                np.flatnonzero(held_out(_count(whole), places[client] + 1) == is_test),
            )

        ids = list(places)
        if by == "client":
            ids = [ids[i] for i in np.flatnonzero(held_out(len(ids), 0) == is_test)]
        if population._load is not None:
            return Population.from_function(load, ids)
        members = {client: load(client) for client in ids}
        return of_clients(members) if by_column and ids else Population(members)

    train, held = part(False), part(True)
    train._schema = held._schema = _schemas.of(population)
    return train, held


def of_clients(members: Mapping[Hashable, PyTree]) -> Population:
    """Returns the population of clients whose columns have the same inner shapes."""
    counts = list(map(_count, members.values()))
    filled = [
        x for x, count in zip(members.values(), counts, strict=True) if count
    ] or list(members.values())
    columns = jax.tree.map(lambda *parts: np.concatenate(parts), *filled)
    rows = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    return Population.from_columns(columns, dict(zip(members, rows, strict=True)))


def _are_tuples_of_examples(population: Population) -> bool:
    """Tells those from tuples of columns, which have one length for all the clients."""
    lengths, forms, kinds = set(), set(), set()
    for client in map(population.client, population.ids):
        if type(client) is not tuple:
            return False
        lengths |= {len(client)} - {0}  # An empty client tells nothing.
        members = [jax.tree.leaves(member, _is_column) for member in client]
        kinds |= {tuple(map(_kind, leaves)) for leaves in members}
        forms |= {tuple(map(_length, leaves)) for leaves in members}
    if len(lengths) > 1 or any(None in form for form in forms):
        return True
    if len(forms) == 1 and lengths - {1, 2} and len(kinds) == 1:
        raise ValueError(
            "Each client is a tuple of like arrays, which could be its columns or its "
            "examples. Put columns in a dict, or examples in a list."
        )
    return False


def _kind(value: PyTree) -> object:
    return getattr(value, "dtype", None), getattr(value, "shape", None)


def _length(value: PyTree) -> int | None:
    return len(value) if _is_column(value) or np.ndim(value) else None


def _is_column(node: object) -> bool:
    return type(node) is list


def _count(client: PyTree) -> int:
    columns = jax.tree.leaves(client, _is_column)
    return len(columns[0]) if columns else 0


def _rows(client: PyTree, rows: np.ndarray) -> PyTree:
    def pick(column: PyTree) -> PyTree:
        if _is_column(column):
            return [column[i] for i in rows]
        return (column.iloc if hasattr(column, "iloc") else column)[rows]

    return jax.tree.map(pick, client, is_leaf=_is_column)
