"""Detects data that are different each time they are read.

A `Population` keeps a copy of its data, which would freeze a random augmentation.
Nothing marks such data, so their first elements are read several times and compared.
That misses a transform that is rare, or is on later elements alone. So a data set that
is read by index also counts as random if reading it draws from a global generator.
"""

import dataclasses
import itertools
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import checksums, host_copies
from tff_xla._src.values.structures import foreign

HEAD = 16  # How many elements of a data set are compared.
_READS = 16  # Shared among the data sets, so a few small ones are read more often.
_PROBES = 8  # How many of the clients that a function loads are tried.


@dataclasses.dataclass(frozen=True)
class Source:
    """A client with data sets, as the user gave it."""

    client: PyTree


def draw(kept: object) -> object:
    """Returns a client's data: a new draw of a `Source`, or else the copy itself."""
    return host_copies.take(kept.client) if isinstance(kept, Source) else kept


def given(kept: object) -> object:
    """As `draw`, but leaves a `Source`'s data sets unread."""
    return kept.client if isinstance(kept, Source) else kept


def sources(clients: Mapping[int, PyTree], drew: bool) -> dict[int, Source]:
    """Of clients that have been read, returns those to read anew for each call.

    If one is random, all are read anew, since a rare augmentation may not show in each.
    `drew` says that reading one of them changed its `generators`.
    """
    datasets = [part for x in clients.values() for part in datasets_in(x)]
    if not (drew or any_random(datasets)):
        return {}
    return {i: Source(x) for i, x in clients.items() if _can_be_read_again(x)}


def keeping(load: Callable[[Any], object]) -> Callable[[Hashable], object]:
    """Makes `load` return what a cache may keep: a copy, or else a `Source`."""
    probes: list[bool] = []

    def kept(client: Hashable) -> object:
        given = load(client)
        before, copy = (
            generators(datasets := datasets_in(given)),
            host_copies.take(given),
        )
        if not datasets:
            return copy
        if generators(datasets) != before:
            probes.append(True)
        if len(probes) < _PROBES and not any(probes):
            probes.append(any_random(datasets, _READS // (len(probes) + 1)))
        return Source(given) if any(probes) and _can_be_read_again(given) else copy

    return kept


def for_one_call(load: Callable[[Hashable], object]) -> Callable[[Hashable], object]:
    """Makes the result of `keeping` return data, with one draw for each client."""
    drawn: dict[Hashable, object] = {}

    def loaded(client: Hashable) -> object:
        if client in drawn:
            return drawn[client]
        if isinstance(kept := load(client), Source):
            return drawn.setdefault(client, draw(kept))
        return kept

    return loaded


def datasets_in(client: PyTree) -> list[object]:
    """Lists the parts of a client's data that make their elements on demand."""
    if isinstance(client, tuple | Mapping):
        parts = client if isinstance(client, tuple) else client.values()
        return [dataset for part in parts for dataset in datasets_in(part)]
    is_data = isinstance(client, list | str | bytes) or foreign.is_array(client)
    is_lazy = hasattr(client, "__getitem__") or isinstance(client, Iterable)
    return [client] if is_lazy and not is_data else []


def generators(datasets: Sequence[object]) -> object:
    """Returns the global generators' states, if a data set is read by index.

    A `DataLoader` is not, and draws a seed each time whether it needs one or not.
    """
    if not any(hasattr(x, "__getitem__") for x in datasets):
        return None
    torch = sys.modules.get("torch")
    own = torch and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), own


def any_random(datasets: Sequence[object], reads: int = _READS) -> bool:
    """Tells whether the first elements of any of them change from read to read."""
    for dataset in datasets:
        first = _head(dataset)
        again = range(max(reads // len(datasets), 1))
        if first and any(_head(dataset) != first for _ in again):
            return True
    return False


def varies(make: Callable[[], PyTree], calls: int = 4) -> bool:
    """Tells whether a function gives other data from one call to the next."""
    results = (checksums.of_clients([host_copies.take(make())]) for _ in range(calls))
    return len(set(results)) > 1


def fixed_examples(client: Hashable, source: Source) -> PyTree:
    """Returns a shuffled client's examples in a fixed order; refuses other draws."""
    draws: list[Any] = [draw(source), draw(source)]
    first, second = (sorted(x, key=_contents) if type(x) is list else x for x in draws)
    if checksums.of_clients([first]) != checksums.of_clients([second]):
        raise ValueError(
            f"The examples of the client {client!r} are random, and a split would keep "
            "one draw of them. Split the data before you augment them, or split with "
            '`by="client"`.'
        )
    return first


def _can_be_read_again(client: PyTree) -> bool:
    datasets = datasets_in(client)
    others = list(filter(_head, datasets))
    if len(others) < len(datasets) and any_random(others):
        raise ValueError(
            "A client has a random data set beside one that can be read only once, so "
            "every round would have the same draws. Make a list of the iterator."
        )
    return len(others) == len(datasets)


def _head(dataset: object) -> list[list[bytes]]:
    """Returns the first elements; none of a data set that can be read only once."""
    elements = None if isinstance(dataset, Iterator) else host_copies.iterate(dataset)
    try:
        head = itertools.islice(() if elements is None else elements, HEAD)
        return list(map(_contents, head))
    except (OSError, RuntimeError, ValueError):  # The first read closed its file, say.
        return []


def _contents(element: object) -> list[bytes]:
    return list(map(_bytes, jax.tree.leaves(element, foreign.is_array)))


def _bytes(value: object) -> bytes:
    try:
        array = foreign.to_numpy(value)
    except (TypeError, ValueError):  # It is ragged.
        return repr(value).encode()
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
