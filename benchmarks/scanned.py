"""Several rounds for each turn of the benchmark, as so many calls or as one."""

import functools
from typing import Any

import jax
import numpy as np

import tff_xla
from benchmarks import compiled
from benchmarks.workloads import Round, Workload


def fed_avg(workload: Workload, *, rounds: int, scan: bool) -> Round:
    """Each round's cohort is the one before it, with 1 added to its ids."""
    tff_xla.set_sync_local_xla_execution_context()

    def cohorts(ids: np.ndarray) -> np.ndarray:
        return np.add.outer(np.arange(rounds), ids) % workload.population

    if not scan:
        call = compiled.from_population(workload)
        return lambda weights, ids: functools.reduce(call, cohorts(ids), weights)

    computation = compiled.fed_avg_of(workload)
    round_ = tff_xla.to_jax(computation)
    data_type = computation.type_signature.parameter[1].member
    packed = tff_xla.pack(compiled.population_of(workload), data_type)

    @jax.jit
    def run(weights: Any, data: Any, ids: jax.Array) -> Any:
        return jax.lax.scan(lambda w, c: (round_(w, data[c]), None), weights, ids)[0]

    return lambda weights, ids: run(weights, packed, cohorts(ids))
