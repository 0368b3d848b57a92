"""Rounds of intrinsics around random leaves, and uneven data for them."""

import random

from tests.search.tensorflow_programs import code

_TOPICS = {
    ("loops",): 2,
    ("loops", "integers"): 3,
    ("integers",): 4,
    ("floats",): 4,
    ("floats", "loops"): 1,
    ("floats", "integers"): 1,
    ("edges",): 2,
    ("gradients",): 2,
    ("random",): 1,
    ("datasets",): 3,
    ("datasets", "loops"): 1,
    ("datasets", "integers"): 1,
}
_VECTOR = "fl.TensorType(np.int32, [None])"
_FIELDS = {
    "m": "np.int32",
    "x": _VECTOR,
    "z": _VECTOR,
    "u": "fl.TensorType(np.float32, [None])",
    "table": "fl.TensorType(np.int32, [None, None])",
    "numbers": "fl.SequenceType(np.int32)",
    "batches": f"fl.SequenceType({_VECTOR})",
}
_FLOATS = "nan inf -inf 0. 0. -0. 1. 1. -1. .5 -2.5 .1 .3 .7 2. 3. 6. -7. 21."

# From integers `c` at the clients to one at the server: the intrinsic and the oracle.
_AGGREGATIONS = [
    ("fl.federated_sum(c)", "np.sum(c, dtype=np.int32)"),
    ("fl.federated_max(c)", "max(c)"),
    (
        "fl.federated_map(leaf(lambda t: t // 3, np.int32), fl.federated_min(c))",
        "min(c) // 3",
    ),
    (
        "fl.federated_aggregate(c, np.int32(0), "
        "leaf(lambda t, n: t + n % 7, np.int32, np.int32), "
        "leaf(lambda t, n: t + n, np.int32, np.int32), leaf(lambda t: -t, np.int32))",
        "-sum(n % 7 for n in c)",
    ),
]
_SOURCE = """\
from math import inf, nan

import federated_language as fl
import numpy as np
import tensorflow as tf

from tests.search.tensorflow_programs.eager import (
    digest, floats, gradient, head, ints, longs, run, value,
)
from tests.search.tensorflow_programs.graphs import leaf

Dataset, random = tf.data.Dataset, tf.random
DATA = fl.to_type({{{fields}}})
CALLS = {calls}


{leaves}
def build():
    @fl.federated_computation(
        fl.FederatedType(np.int32, fl.SERVER), fl.FederatedType(DATA, fl.CLIENTS)
    )
    def program(s, data):
        results = []
        for fn in {names}:
            given = fl.federated_broadcast(s), data
            r = fl.federated_map(leaf(fn, np.int32, DATA), given)
            c = r[0]
            s = {compiled}
            results += [s, *(r[i] for i in range(len(r.type_signature.member)))]
        return results

    return program


def expected(s, data):
    results = []
    for fn in {names}:
        r = [run(fn, tf.constant(s, tf.int32), value(d, DATA)) for d in data]
        c = [row[0] for row in r]
        s = {eager}
        results += [s, *zip(*r)]
    return results
"""


def source(choices, settings):
    writer = code.Writer(choices, choices.weighted(_TOPICS))
    names = choices.several(lambda: writer.leaf(settings.feed != "to_jax"), 8, 2)
    fields = [name for name in _FIELDS if name in writer.fields]
    compiled, eager = choices.pick(_AGGREGATIONS)
    return _SOURCE.format(
        fields=", ".join(f'"{name}": {_FIELDS[name]}' for name in fields),
        calls=_calls(choices, fields),
        leaves=writer.lines,
        names=f"[{', '.join(names)}]",
        compiled=compiled,
        eager=eager,
    )


def _calls(choices, fields):
    sizes = [*range(choices.pick([1, 1, 0]), 4), choices.pick([3, 5, 7])]
    rng = random.Random(choices.number(0, 999))

    def numbers(count):
        """They are positive, so that padding looks like none of them."""
        return rng.choices(range(1, 10), k=count)

    def client():
        n, other = choices.pick(sizes), rng.choice(sizes)
        table = [numbers(other) for _ in range(n)]
        made = {
            "m": rng.randrange(10),
            "x": numbers(n),
            "z": numbers(other),
            "u": f"[{', '.join(rng.choices(_FLOATS.split(), k=n))}]",
            "table": table if n * other else f"np.ones(({n}, {other}), np.int32)",
            "numbers": numbers(rng.randrange(6)),
            "batches": [numbers(rng.choice(sizes)) for _ in range(rng.randrange(4))],
        }
        return "{" + ", ".join(f'"{name}": {made[name]}' for name in fields) + "}"

    def call():
        clients = [client() for _ in range(choices.pick([3, 2, 4, 1, 3, 4, 9]))]
        rows = "".join(f"    {row},\n" for row in clients)
        return f"({rng.randrange(9)}, [\n{rows}])"

    return f"[{', '.join(choices.several(call, 5, 2))}]"
