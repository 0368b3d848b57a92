"""Sums two clients, one of them late: `late.py SECONDS started|fresh`."""

import sys
import time

import federated_language as fl
import jax
import numpy as np

import tff_xla

seconds, order = float(sys.argv[1]), sys.argv[2]
jax.config.update("jax_num_cpu_devices", 2)
if order == "started":
    jax.devices()
tff_xla.set_sync_local_xla_execution_context()


@tff_xla.computation(np.float32)
def slow(x):
    return jax.pure_callback(lambda x: time.sleep(seconds * bool(x > 1)) or x, x, x)


@fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
def total(x):
    return fl.federated_sum(fl.federated_map(slow, x))


print(float(total([1, 2])))
