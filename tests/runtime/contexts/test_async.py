"""The async context, and the mergeable context over several of them."""

import asyncio
import functools
import inspect
import threading

import federated_language as fl
import jax
import numpy as np
import pandas as pd
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import WEIGHTS, at_clients
from tff_xla import native
from tff_xla._src.passes import effects

fed_avg = programs.make_fed_avg()
CLIENTS = programs.make_clients([9, 0, 4, 1, 14, 2, 3])
INTEGERS = at_clients(np.int32)
total = fl.federated_computation(lambda x: fl.federated_secure_sum(x, 9), INTEGERS)


@functools.cache  # A context keeps what it has compiled.
def create(limit=-1, devices=2, start=0, default=0):
    return tff_xla.create_async_local_xla_execution_context(
        default,
        mesh=ways.mesh(devices, start),
        max_concurrent_computation_calls=limit,
    )


def in_subrounds(count, default=0):
    workers = [create(devices=1, default=default), create(start=1, default=default)]
    context = native.create_mergeable_comp_execution_context(workers, count)
    return fl.framework.get_context_stack().install(context)


@pytest.mark.slow
def test_concurrent_calls_with_collectives():
    one, other = create(devices=8), create(devices=4, start=2)

    async def main():
        return await asyncio.gather(
            *(c.invoke(fed_avg, (WEIGHTS, CLIENTS)) for c in [one, other] * 10),
            *(c.invoke(total, [1] * n) for n in range(10) for c in (one, other)),
        )

    results = asyncio.run(main())
    programs.assert_close(results[:20], [programs.numpy_fed_avg(WEIGHTS, CLIENTS)] * 20)
    assert results[20:] == list(np.arange(10).repeat(2))


def test_calls_overlap_up_to_the_limit():
    together, inside, most = threading.Barrier(2, timeout=60), [], []

    def clients():
        inside.append(None)
        together.wait()
        most.append(len(inside))
        together.wait()
        inside.pop()
        yield 1

    async def main(context):
        return await asyncio.gather(
            *(context.invoke(total, clients()) for _ in range(6))
        )

    assert asyncio.run(main(create(limit=2))) == [1] * 6
    assert set(most) == {2}


def test_cancelled_and_failed_calls():
    started, release, ran = threading.Event(), threading.Event(), []

    def clients(name):
        ran.append(name)
        started.set()
        release.wait(60)
        yield 1

    async def main(context):
        tasks = [asyncio.create_task(context.invoke(total, clients(n))) for n in "ab"]
        await asyncio.to_thread(started.wait)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        release.set()
        with pytest.raises(ValueError, match="client 1"):
            await context.invoke(total, [1, 10])
        return await context.invoke(total, [1, 2])

    assert asyncio.run(main(create(limit=1))) == 3
    assert ran == ["a"]


def test_the_callers_settings_reach_the_thread():
    plus_one, context = tff_xla.computation(lambda x: x + 1, np.int64), create()
    assert isinstance(asyncio.run(context.invoke(plus_one, 1)), np.ndarray)
    with jax.enable_x64(True):
        assert isinstance(asyncio.run(context.invoke(plus_one, 1)), jax.Array)


def test_under_a_federated_program():
    async def main():
        model = fed_avg(fed_avg(WEIGHTS, CLIENTS), CLIENTS)
        return await fl.program.materialize_value(model)

    context = fl.program.NativeFederatedContext(create())
    with fl.framework.get_context_stack().install(context):
        got = asyncio.run(main())
    want = programs.numpy_fed_avg(programs.numpy_fed_avg(WEIGHTS, CLIENTS), CLIENTS)
    programs.assert_close(got, want)


@pytest.mark.parametrize(
    "count",
    [
        pytest.param(None, marks=pytest.mark.slow),
        3,
        pytest.param(20, marks=pytest.mark.slow),
    ],
)
def test_subrounds(count):
    want = programs.numpy_fed_avg(WEIGHTS, CLIENTS)
    form = native.compile_to_mergeable_comp_form(fed_avg)

    async def in_a_running_loop():
        return fed_avg(WEIGHTS, tff_xla.Population(CLIENTS))

    with in_subrounds(count):
        programs.assert_close(fed_avg(WEIGHTS, map(iter, CLIENTS)), want)
        programs.assert_close(asyncio.run(in_a_running_loop()), want)
        context = fl.framework.get_context_stack().current
        programs.assert_close(context.invoke(form, (WEIGHTS, CLIENTS)), want)
        stack = fl.federated_computation(tff_xla.federated_stack, INTEGERS)
        assert stack(np.arange(7)).tolist() == list(range(7))
        with pytest.raises(ValueError, match="client 5"):
            total([1, 1, 1, 1, 1, 10, 1])
        with pytest.raises(TypeError, match="client 4: expected int32"):
            total([1, 1, 1, 1, "a"])


def test_subrounds_slice_each_form_by_client():
    x, y = np.arange(4), np.arange(4) * 10
    row = fl.to_type({"x": np.int32, "y": np.int32})
    same = fl.federated_computation(lambda v: v, at_clients(row))
    sums = fl.federated_computation(fl.sequence_sum, at_clients(fl.SequenceType(row)))
    want = [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]
    with in_subrounds(2):  # Each has as many clients as the struct has fields.
        assert same({"x": x, "y": tff_xla.Population(y)}) == want
        assert same(pd.DataFrame({"x": x, "y": y})) == want
        assert sums({"x": x[:, None], "y": y[:, None]}) == want


def test_a_call_without_clients_is_one_subround():
    @fl.federated_computation
    def count():
        one = fl.federated_eval(tff_xla.computation(lambda: 1), fl.CLIENTS)
        return fl.federated_sum(one), one

    with in_subrounds(4, default=3):
        assert count() == (3, [1, 1, 1])


@pytest.mark.slow
def test_subrounds_draw_each_random_value_once():
    draw = tff_xla.computation(lambda: (effects.fresh_bits()[0] >> 8).astype(np.int32))
    add = tff_xla.computation(lambda a, b: a + b)

    @fl.federated_computation(INTEGERS)
    def masked(x):
        mask = fl.federated_eval(draw, fl.SERVER)
        noise = fl.federated_map(add, (x, fl.federated_eval(draw, fl.CLIENTS)))
        both = fl.federated_map(add, (noise, fl.federated_broadcast(mask)))
        return fl.federated_sum(both), noise, mask

    with in_subrounds(3):
        got, noise, mask = masked([0] * 5)
    assert got == sum(noise) + 5 * mask and len(set(map(int, noise))) == 5


def test_few_subrounds_are_in_memory_at_once():
    class Counting(fl.framework.AsyncContext):
        inner, active, most = create(), 0, 0

        async def invoke(self, comp, arg):
            self.active += 1
            result = await self.inner.invoke(comp, arg)
            self.active -= 1
            self.most = max(self.most, self.active)
            sizes.append(len(loads) - sum(sizes))
            return result

    loads, sizes, worker = [], [], Counting()
    population = tff_xla.Population.from_function(
        lambda i: loads.append(i) or CLIENTS[i % 7], range(70), cache_size=2
    )
    context = native.create_mergeable_comp_execution_context([worker], 10)
    got = context.invoke(fed_avg, (WEIGHTS, population))
    programs.assert_close(got, programs.numpy_fed_avg(WEIGHTS, CLIENTS))
    assert loads == list(range(70)) and max(sizes) == 7 and worker.most == 0


def test_dependent_aggregations_have_no_mergeable_form():
    @tff_xla.computation
    def centre(x, top):
        return x - top

    @fl.federated_computation(INTEGERS)
    def spread(x):
        top = fl.federated_broadcast(fl.federated_max(x))
        return fl.federated_sum(fl.federated_map(centre, (x, top)))

    message = r"`federated_sum`.* depends on .*`federated_max`.* through `centre`"
    with pytest.raises(ValueError, match=message):
        native.compile_to_mergeable_comp_form(spread)
    with in_subrounds(2), pytest.raises(ValueError, match=message):
        spread([1, 2])


@pytest.mark.slow
def test_merging_two_halves_by_hand(compiled):
    form = native.compile_to_mergeable_comp_form(fed_avg)
    halves = [form.up_to_merge(WEIGHTS, part) for part in (CLIENTS[:3], CLIENTS[3:])]
    got = form.after_merge((WEIGHTS, []), form.merge(*halves))
    programs.assert_close(got, programs.numpy_fed_avg(WEIGHTS, CLIENTS))


def test_native_has_tffs_parameters():
    local = "default_num_clients max_concurrent_computation_calls stream_structs"
    want = {
        "compile_to_mergeable_comp_form": "comp",
        "desugar_and_transform_to_native": "comp",
        "transform_to_native_form": "comp transform_math_to_tf grappler_config",
    }
    for verb in ("create", "set"):
        want[f"{verb}_sync_local_cpp_execution_context"] = local
        want[f"{verb}_async_local_cpp_execution_context"] = local
        want[f"{verb}_mergeable_comp_execution_context"] = (
            "async_contexts num_subrounds"
        )
    signatures = {
        name: inspect.signature(getattr(native, name)) for name in native.__all__
    }
    assert {name: " ".join(s.parameters) for name, s in signatures.items()} == want


@pytest.mark.slow
def test_pytrees_under_a_federated_program():
    state = {1: jax.random.key(0), 2: None}
    split = tff_xla.computation(
        lambda s: s | {1: jax.random.fold_in(s[1], 7)}, tff_xla.type_of(state)
    )

    async def main():
        return await fl.program.materialize_value(split(split(state)))

    with fl.framework.get_context_stack().install(
        fl.program.NativeFederatedContext(create())
    ):
        [bits], _ = asyncio.run(main())
    want = jax.random.fold_in(jax.random.fold_in(state[1], 7), 7)
    assert bits.tolist() == jax.random.key_data(want).tolist()


def test_errors_in_subrounds_name_the_field_and_the_id():
    population = tff_xla.Population({10: [], 11: [], 12: [1], 13: []})
    with in_subrounds(2):
        with pytest.raises(
            TypeError, match=r"argument\.data, the client 12, element 0"
        ):
            fed_avg(WEIGHTS, population)
        with pytest.raises(TypeError, match=r"argument\.model\.w:"):
            fed_avg(WEIGHTS | {"w": 1}, CLIENTS)
