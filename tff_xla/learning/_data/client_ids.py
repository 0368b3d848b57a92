"""Cohorts, and their clients' ids in forms that are the same in every Python run."""

import hashlib
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

import tff_xla
from tff_xla.learning._federated import PyTree


class Cohort(Protocol):
    """Clients that have ids: a `tff_xla.Population`, or `population[ids]`."""

    @property
    def ids(self) -> Sequence[Hashable]: ...
    def __len__(self) -> int: ...


# Also a mapping from each id to that client's data, or the clients' data in a list.
CohortLike = Cohort | Iterable[PyTree]


def plain(client: object) -> Hashable:
    """Returns an id as a Python literal. Ids that are equal give the same one."""
    if isinstance(client, np.generic):
        client = client.item()
    if isinstance(client, tuple):
        return tuple(map(plain, client))
    if isinstance(client, int) or (isinstance(client, float) and client.is_integer()):
        return int(client)
    if type(client) in (str, bytes):
        return client
    raise TypeError(
        "A client's id must be a string, bytes, an integer or a tuple of those, got "
        f"{client!r}."
    )


def listed(ids: Iterable[object]) -> list[Hashable]:
    """Returns the plain ids of a list or an array."""
    if isinstance(ids, str | bytes) or not np.iterable(ids):
        raise TypeError(f"Expected a list of ids, such as [{ids!r}].")
    return list(map(plain, ids.tolist() if hasattr(ids, "tolist") else ids))


def tags(ids: Sequence[Hashable]) -> np.ndarray:
    """Returns a hash of 64 bits for each id. Python's own differs from run to run."""
    texts = (ascii(plain(client)).encode() for client in ids)
    digests = b"".join(hashlib.blake2b(t, digest_size=8).digest() for t in texts)
    return np.frombuffer(digests, "<u4").reshape(-1, 2)


def checksum(ids: Sequence[Hashable]) -> int:
    """Returns a checksum of the ids, in their order."""
    return zlib.crc32(tags(ids).tobytes())


def identify(cohort: CohortLike) -> tuple[CohortLike, Sequence[Hashable]]:
    """Returns the clients' data and their ids. In a list, those are the positions."""
    if isinstance(cohort, Mapping):
        cohort = tff_xla.Population._of_one_draw(cohort)
    if hasattr(cohort, "ids"):
        return cohort, cohort.ids
    cohort = list(cohort)
    return cohort, range(len(cohort))
