"""The fingerprint of a population, which a checkpoint holds."""

import contextlib
import hashlib

import tff_xla
from tff_xla.learning._data import client_ids


def checksum(population: tff_xla.Population) -> str:
    """Returns a hash of the ids and the examples, which is the same on every machine.

    It covers every example, in order. Of a population from `from_function` it covers
    all the ids, and the examples of eight evenly spaced clients. Of one with random
    data sets it covers only the ids.
    """
    both = hashlib.sha256(f"{len(population)} {population._store.checksum()}".encode())
    with contextlib.suppress(TypeError):  # Ids that are not plain are left out.
        both.update(ascii(client_ids.listed(population.ids)).encode())
    return both.hexdigest()[:32]
