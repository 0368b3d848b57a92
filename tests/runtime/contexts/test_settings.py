"""Where users run it: in threads and event loops, after Ctrl-C, with x64 on or off."""

import asyncio
import sys
from concurrent import futures

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import WEIGHTS, at_clients

CLIENTS = programs.make_clients([6, 0, 3, 9])
WANT = programs.numpy_fed_avg(WEIGHTS, CLIENTS)
fed_avg = programs.make_fed_avg()


def test_in_a_running_event_loop(compiled):
    async def cell():
        return fed_avg(WEIGHTS, CLIENTS)

    programs.assert_close(asyncio.run(cell()), WANT)


def test_a_thread_pool_shares_the_main_threads_context():
    population, fresh = tff_xla.Population(CLIENTS), programs.make_fed_avg()
    cohorts = [[0, 1], [2, 3], [3], [0, 2, 3, 1]] * 10

    def call(i):
        listed = [CLIENTS[j] for j in cohorts[i]]
        got = fresh(WEIGHTS, population[cohorts[i]] if i % 8 < 4 else listed)
        programs.assert_close(got, programs.numpy_fed_avg(WEIGHTS, listed))

    before = fl.framework.get_context_stack().current
    tff_xla.set_sync_local_xla_execution_context(mesh=ways.mesh(4))
    try:
        with futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(call, range(len(cohorts))))
    finally:
        fl.framework.set_default_context(before)


def test_a_threads_own_context_stays_its_own():
    @fl.federated_computation
    def count():
        return fl.federated_sum(fl.federated_value(1, fl.CLIENTS))

    def in_a_thread(fn):
        with futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(fn).result()

    def with_clients(number):
        tff_xla.set_sync_local_xla_execution_context(number, mesh=ways.mesh(1))
        return count()

    before = fl.framework.get_context_stack().current
    try:
        assert with_clients(2) == 2 and in_a_thread(lambda: with_clients(3)) == 3
        assert in_a_thread(count) == count() == 2
    finally:
        fl.framework.set_default_context(before)


def interrupt(call, name):
    """Presses Ctrl-C when `call` enters a function of this name."""

    def press(frame, event, _):
        if event == "call" and frame.f_code.co_name == name:
            raise KeyboardInterrupt

    sys.setprofile(press)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        sys.setprofile(None)


def test_ctrl_c_at_each_stage(compiled):
    type_spec = fl.SequenceType(programs.ROWS)

    def add(total, batch):
        return total + batch.sum()

    local_sum = tff_xla.computation(lambda batches: batches.reduce(0.0, add), type_spec)
    total = fl.federated_computation(
        lambda x: fl.federated_sum(fl.federated_map(local_sum, x)),
        at_clients(type_spec),
    )
    population = tff_xla.Population([[[1, 2], [3]], [[4]]])
    context = fl.framework.get_context_stack().current
    stages = "make_plan split device_put add lower_jaxpr_to_module compile check"
    for name in stages.split():
        interrupt(lambda: total(population), name)
        assert fl.framework.get_context_stack().current is context
        assert jnp.zeros(()).dtype == np.float32
    with futures.ThreadPoolExecutor(1) as pool:  # It would wait for a lock left held.
        assert pool.submit(context.invoke, total, population).result(600) == 10
    assert total(population) == 10


def test_ctrl_c_while_the_devices_work(compiled):
    def halve(steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: x / 2 + 1, jnp.float32(0))

    each = programs.on_each(halve, np.int32)
    interrupt(lambda: list(each([10**7, 1])), "fetch")
    assert each([1, 2]) == [1, 1.5]


def test_toggling_x64_between_calls(compiled):
    population = tff_xla.Population([2**40, 1])
    total = fl.federated_computation(fl.federated_sum, at_clients(np.int64))
    each = programs.on_each(lambda x: x + 1, np.int64)
    zeros, state = tff_xla.computation(lambda x: jnp.zeros(x.shape)), population
    for step, x64 in enumerate([False, True, False, True], 1):
        with jax.enable_x64(x64):
            state = each(state)
            assert int(total(state)) == 2**40 + 1 + 2 * step
            assert isinstance(state[0], jax.Array if x64 else np.ndarray)
            assert zeros(np.int32(1)).dtype == (np.float64 if x64 else np.float32)
            assert fed_avg(WEIGHTS, CLIENTS)["w"].dtype == np.float32


@pytest.mark.slow
def test_constant_arguments_inside_a_transformation(every_way):
    def scaled(w):
        return w * fed_avg(WEIGHTS, CLIENTS)["b"]

    programs.assert_close(jax.grad(scaled)(1.0), WANT["b"])
    programs.assert_close(jax.jit(scaled)(1.0), WANT["b"])
