"""One host of a test of several: `host.py SCENARIO PORT COUNT INDEX`. Prints JSON."""

import json
import os
import signal
import sys
import time

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tests import programs
from tests.programs import ROWS, WEIGHTS, at_clients

CLIENTS = programs.make_clients([9, 0, 4, 1, 14, 2, 3, 8, 8, 5, 23, 6])
COHORTS = [[10, 3, 0, 7, 1, 4, 2], [5], [11, 9, 8, 6]]


def tell(report):
    print(f"\nreport {json.dumps(report)}", flush=True)  # Gloo prints too.


def error_of(call):
    try:
        call()
    except (RuntimeError, ValueError, OSError) as error:
        return str(error)
    return None


def train(index):
    fed_avg, loads, report = programs.make_fed_avg(), [], {}
    lazy = tff_xla.Population.from_function(
        lambda i: loads.append(i) or CLIENTS[i], range(len(CLIENTS))
    )
    packed = tff_xla.Population(CLIENTS)
    for name, cohort in {
        "loaded": lazy.__getitem__,
        "packed": packed.__getitem__,
        "lists": lambda ids: [CLIENTS[i] for i in ids],
    }.items():
        model = WEIGHTS
        for ids in COHORTS:
            model = fed_avg(model, cohort(ids))
        report[name] = jax.tree.map(lambda x: np.asarray(x).tolist(), model)
    report["loads"] = list(loads)

    double = programs.on_each(lambda x: 2 * x, ROWS)
    result = double(double([np.arange(n) for n in range(1, 6)]))
    report["stayed"] = not result._flat_values[0].value.data.is_fully_addressable
    report["clients"] = [x.tolist() for x in double(result[::-1])]

    last = tff_xla.computation(lambda a, b: b, np.int32, np.int32)
    same = tff_xla.computation(lambda a: a, np.int32)

    @fl.federated_computation(at_clients(np.int32))
    def ordered(x):
        secure = fl.federated_secure_sum(x, 9)
        final = fl.federated_aggregate(x, 0, last, last, same)
        return tff_xla.federated_stack(x), final, secure

    report["ordered"] = [
        [np.asarray(x).tolist() for x in ordered(xs)] for xs in ([3, 1, 4, 1, 5], [7])
    ]
    report["check"] = error_of(lambda: ordered([1, 1, 1, 10]))

    scaled = programs.on_each(lambda x: x * (2 + index), np.float32)
    report["programs"] = error_of(lambda: scaled([1, 2]))
    report["cohorts"] = error_of(lambda: fed_avg(WEIGHTS, lazy[[index, 5]]))
    report["models"] = error_of(lambda: fed_avg(WEIGHTS | {"b": index}, packed))
    own = WEIGHTS | {"b": jnp.float32(index)}
    report["own seeds"] = error_of(lambda: fed_avg(own, packed))
    total = fl.federated_computation(fl.sequence_sum, fl.SequenceType(np.int32))
    report["sequences"] = error_of(lambda: total([1, index]))
    report["one sequence"] = int(total([1, 2]))

    def broken(i):
        return CLIENTS[i] if i else open("/no such folder/client 0")

    population = tff_xla.Population.from_function(broken, range(6))
    report["loader"] = error_of(lambda: fed_avg(WEIGHTS, population))
    report["afterwards"] = double([jnp.ones(1)])[0].tolist()
    return report


def killed(index):
    fed_avg = programs.make_fed_avg()
    model = jax.block_until_ready(fed_avg(WEIGHTS, CLIENTS))
    if index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1)
    tell(error_of(lambda: jax.block_until_ready(fed_avg(model, CLIENTS))))
    os._exit(1)  # JAX's own shutdown would wait for the dead host.


if __name__ == "__main__":
    scenario, port, count, index = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        int(count),
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    tff_xla.set_sync_local_xla_execution_context()
    tell({"train": train, "killed": killed}[scenario](int(index)))
