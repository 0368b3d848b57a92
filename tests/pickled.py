"""Each kind of thing that users pickle: `python pickled.py FOLDER` with a release.

`data/pickles_1` is from commit 93700cd, `pickles_2` from e4453cd, and `pickles_3` from
the first code with that format. Never write a file again; the script only adds some.
"""

import functools
import operator
import pathlib
import pickle
import sys
import warnings

import federated_language as fl
import jax.numpy as jnp
import numpy as np
import optax

import tff_xla
from tests.learning import regression
from tff_xla import learning

VECTOR, NUMBERS = fl.TensorType(np.int32, [None]), fl.SequenceType(np.int32)
CLIENT = (np.int32, VECTOR, NUMBERS, fl.SequenceType(VECTOR))
DATA = [(1, [1, 2], [3], [[1], [2, 3]]), (2, [5], [4, 6], [])]


def at_clients(member):
    return fl.FederatedType(fl.to_type(member), fl.CLIENTS)


def passed(member, clients):
    return fl.federated_computation(lambda x: x, at_clients(member))(clients)


def mapping(fn, member):
    return fl.federated_computation(
        lambda x: fl.federated_map(tff_xla.computation(fn), x), at_clients(member)
    )


def grown(number, vector, numbers, vectors):
    more = functools.partial(jnp.add, 1)
    return number + 1, vector * 2, numbers.map(more), vectors.map(more)


def with_shared():
    @fl.federated_computation(at_clients(np.int32))
    def pair(own):
        return fl.federated_zip({"all": fl.federated_value(7, fl.CLIENTS), "own": own})

    return pair([1, 2])


def broadcast():
    server = fl.FederatedType(fl.to_type((NUMBERS, np.str_, np.int32)), fl.SERVER)
    doubled = tff_xla.computation(lambda a, b, c: (a.map(jnp.negative), b, 2 * c))

    @fl.federated_computation(server, at_clients(np.int32))
    def pair(shared, own):
        sent = fl.federated_broadcast(shared)
        return fl.federated_zip((sent, fl.federated_map(doubled, sent), own))

    return pair(([1, 2], "a", 3), [4, 5])


def raised(fn, *args):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", tff_xla.FallbackWarning)
            fn(*args)
    except Exception as error:
        return error


def joined(vectors):  # Its state grows, so it runs stepwise.
    return vectors.reduce(jnp.zeros(0, jnp.int32), jnp.append)


def stepwise():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tff_xla.FallbackWarning)
        return mapping(joined, CLIENT[3])([x[3] for x in DATA])


def first_feature(w, batch):
    return w * batch[0][:, 0]


def scaffold(model):
    return learning.scaffold(
        model,
        optax.sgd(0.1),
        population_size=5,
        batch_size=4,
        aggregator=learning.adaptive_clip(1.0),
    )


@functools.cache
def trained():
    process = scaffold(regression.model())
    cohort = regression.population()[regression.COHORTS[0]]
    return process.next(process.initialize(), cohort)


def arrays(*clients):
    return tff_xla.Population([list(map(np.int32, client)) for client in clients])


SECURE_SUM = fl.federated_computation(
    lambda x: fl.federated_secure_sum(x, 3), at_clients(np.int32)
)
RESULTS = {
    "client_values": lambda: mapping(grown, CLIENT)(DATA),
    "sliced": lambda: mapping(grown, CLIENT)(DATA)[1:],
    "passed_through": lambda: passed(CLIENT, DATA),
    "cohort_passed_through": lambda: passed(CLIENT, tff_xla.Population(DATA)[[1, 0]]),
    "compact_passed_through": lambda: passed(CLIENT[3], arrays([[1, 2], [3]], [[4]])),
    "compact_numbers": lambda: passed(NUMBERS, arrays([1, 2], [], [3])[[2, 0]]),
    "columns": lambda: passed(NUMBERS, tff_xla.Population([np.int32([1, 2])] * 2)),
    "loaded": lambda: passed(VECTOR, tff_xla.Population.from_function(range, [1, 2])),
    "shared": with_shared,
    "empty_sequences": lambda: mapping(lambda x: x.map(jnp.abs), NUMBERS)([[], []]),
    "broadcast": broadcast,
    "strings": lambda: passed((np.str_, fl.SequenceType(np.str_)), [("a", ["b", "c"])]),
    "stepwise": stepwise,
    "no_clients": lambda: passed(np.int32, []),
}
PACKED = {
    "packed": lambda: tff_xla.pack(DATA, fl.to_type(CLIENT)),
    "packed_cohort": lambda: tff_xla.pack(DATA, fl.to_type(CLIENT))[np.array([1])],
    "packed_stacks": lambda: tff_xla.pack(np.int32([[1, 2], [3, 4]]), NUMBERS),
    "packed_empty": lambda: tff_xla.pack([[], []], NUMBERS),
}
ERRORS = {
    "mismatch": lambda: raised(passed, VECTOR, [[1], 2]),
    "failed_check": lambda: raised(SECURE_SUM, [1, 9]),
    "unknown_client": lambda: raised(tff_xla.Population({"ann": 1}).__getitem__, ["x"]),
    "fallback": lambda: raised(mapping(joined, CLIENT[3]), [x[3] for x in DATA]),
}
OTHERS = {
    "fingerprint": lambda: tff_xla.fingerprint(SECURE_SUM),
    "explanation": lambda: tff_xla.explain(mapping(grown, CLIENT), DATA),
    "model": regression.model,
    "masked_model": lambda: learning.Model(
        operator.mul, 2.0, tff_xla.data.pad([[5, 6], [7]])
    ),
    "state": lambda: trained()[0],
    "history": lambda: learning.History([{"round": 1, **trained()[1]}]),
    "public_names": lambda: {
        name: getattr(learning, name) for name in learning.__all__
    },
}
ALL = RESULTS | PACKED | ERRORS | OTHERS

if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    for name, make in ALL.items():
        if not (path := pathlib.Path(sys.argv[1]) / f"{name}.pickle").exists():
            try:
                path.write_bytes(pickle.dumps(make()))
            except Exception as error:
                print(f"This release has no pickle of {name}: {error!r}")
