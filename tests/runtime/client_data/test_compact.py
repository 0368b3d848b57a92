"""A population holds its data once, whatever their form."""

import tracemalloc

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs

RNG = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RNG.integers(-9, 9, shape).astype(dtype)


def rows(*inner, dtype=np.float32):
    return fl.TensorType(dtype, [None, *inner])


FORMS = {
    "batches": (lambda n: (floats(n, 3), floats(n)), programs.BATCH),
    "empty batches": (lambda n: floats(n - 1, 2), rows(2)),
    "empty rows": (lambda n: floats(n, 0), rows(0)),
    "examples": (lambda n: (floats(2), np.int32(n)), (rows(), np.int32)),
    "another order": (
        lambda n: {"x": floats(n), "y": floats(1)},
        fl.StructType([("y", rows()), ("x", rows())]),
    ),
    "transposed": (lambda n: floats(3, n).T, rows(3)),
    "bfloat16": (lambda n: floats(n, dtype=jnp.bfloat16), rows(dtype=jnp.bfloat16)),
    "float64": (lambda n: floats(n, dtype=np.float64), rows()),
    "a late other dtype": (lambda n: floats(n, dtype="f8" if n == 2 else "f4"), rows()),
    "a late other width": (lambda n: floats(2, 1 + (n == 2)), rows(None)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_client_gets_its_own_data(form, compiled):
    make, type_spec = FORMS[form]
    clients = [list(map(make, sizes)) for sizes in ([], [4, 1], [], [3], [2, 5])]

    def checksum(total, element):
        parts = [element[k] for k in "xy"] if form == "another order" else element
        for x in jax.tree.leaves(parts):
            total = 2 * total + (x.astype(np.float32).ravel().cumsum()).sum() + x.size
        return total

    want = [0.0] * len(clients)
    for i, client in enumerate(clients):
        for element in client:
            want[i] = checksum(want[i], element)
    run = programs.on_each(
        lambda xs: xs.reduce(0.0, checksum), fl.SequenceType(type_spec)
    )
    population = tff_xla.Population(iter(clients))
    assert list(run(population)) == want
    with jax.disable_jit():
        assert list(run(population[np.array([4, 0, 1])])) == [want[4], 0, want[1]]


def test_a_wrong_shape_names_its_client(compiled):
    population = tff_xla.Population({"ann": [floats(2)], "bob": [floats(2), floats(3)]})
    run = programs.on_each(
        lambda xs: xs.length, fl.SequenceType(fl.TensorType(np.float32, [2]))
    )
    with pytest.raises(TypeError, match=r"'bob', element 1: expected float32\[2\]"):
        run(population)


@pytest.mark.slow
def test_the_host_holds_the_data_once(compiled):
    def clients(count):
        return ([floats(10, 100), floats(3, 100)] for _ in range(count))

    run = programs.on_each(
        lambda xs: xs.reduce(0.0, lambda total, x: total + x.sum()),
        fl.SequenceType(rows(100)),
    )
    run(tff_xla.Population(clients(2)))
    tracemalloc.start()
    try:
        run(tff_xla.Population(clients(4000))[:2])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * 4000 * 13 * 100 * 4
