"""`Population`, and results that stay on the devices."""

import dataclasses

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import WEIGHTS, at_clients
from tff_xla._src.runtime.contexts import sync_context

fed_avg = programs.make_fed_avg()
CLIENTS = programs.make_clients([6, 0, 3, 9, 17, 4])


def test_ids():
    population = tff_xla.Population({"a": 1, "b": 2, "c": 3})
    assert population.ids == ("a", "b", "c") and len(population) == 3
    assert population[np.array(["c", "a", "c"])].ids == ("c", "a", "c")
    assert population[np.array([True, False, True])].ids == population[::2].ids
    assert tff_xla.Population([5, 6])[jax.numpy.array([1])].ids == (1,)
    with pytest.raises(KeyError, match="no client 'd'"):
        population[["d"]]
    with pytest.raises(TypeError, match="list of ids"):
        population["a"]


def test_cohorts_share_one_executable(compiled):
    population, round_ = tff_xla.Population(CLIENTS), programs.make_fed_avg()
    with ways.counting_compilations() as seen:
        got = [round_(WEIGHTS, population[ids]) for ids in ([4, 0, 4], [2], [1, 5, 3])]
    assert len(seen) == 1
    for model, ids in zip(got, ([4, 0, 4], [2], [1, 5, 3]), strict=True):
        want = programs.numpy_fed_avg(WEIGHTS, [CLIENTS[i] for i in ids])
        programs.assert_close(model, want)


def test_one_population_serves_several_types_and_meshes():
    population = tff_xla.Population([[1, 2], [3], []])
    for dtype, devices in [(np.int32, 1), (np.float32, 8), (np.int32, 2)]:
        type_spec = at_clients(fl.SequenceType(dtype))
        total = fl.federated_computation(lambda x: fl.sequence_sum(x), type_spec)
        with ways.compiled(devices):
            got = total(population[[1, 2, 0]])
        assert got == [3, 0, 3] and got[0].dtype == dtype


def test_what_does_not_fit_stays_on_the_host():
    small = dataclasses.replace(ways.create().devices, storage=10)
    population = tff_xla.Population(CLIENTS)
    before = sum(array.nbytes for array in jax.live_arrays())
    with fl.framework.get_context_stack().install(sync_context.SyncContext(0, small)):
        got = jax.device_get(fed_avg(WEIGHTS, population[[3, 0]]))
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 39 * 16
    programs.assert_close(
        got, programs.numpy_fed_avg(WEIGHTS, [CLIENTS[3], CLIENTS[0]])
    )


def test_client_results_go_to_the_next_call_on_the_devices(compiled, monkeypatch):
    type_spec = fl.SequenceType(programs.BATCH)
    count = tff_xla.computation(lambda n, s: n + s.length, np.int32, type_spec)

    @fl.federated_computation(at_clients(np.int32), at_clients(type_spec))
    def add_lengths(n, data):
        return fl.federated_map(count, (n, data))

    with monkeypatch.context() as patch:
        patch.delattr("tff_xla._src.runtime.client_data.per_client.DeviceData._fetched")
        state = add_lengths(range(6), CLIENTS)
        state = add_lengths(add_lengths(state, CLIENTS), CLIENTS[::-1])
        with ways.compiled(8):
            state = add_lengths(state, CLIENTS)
    lengths = np.array(list(map(len, CLIENTS)))
    assert state == list(np.arange(6) + 3 * lengths + lengths[::-1])
    assert isinstance(state[-1], jax.Array) and len(state[1:3]) == 2


def test_a_function_loads_clients_through_a_bounded_cache(compiled):
    loads = []
    population = tff_xla.Population.from_function(
        lambda name: loads.append(name) or iter(CLIENTS[int(name)]),
        "012345",
        cache_size=2,
    )
    for ids in ("03", "30", "45", "0"):
        want = programs.numpy_fed_avg(WEIGHTS, [CLIENTS[int(i)] for i in ids])
        programs.assert_close(fed_avg(WEIGHTS, population[list(ids)]), want)
    assert "".join(loads) == "03450"
