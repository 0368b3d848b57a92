"""`verify` finds planted faults, and raises no false alarm."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, WEIGHTS, at_clients
from tff_xla._src.passes import effects
from tff_xla._src.passes.padding import registry
from tff_xla._src.runtime.execution import plan_runner

pytestmark = pytest.mark.filterwarnings("error:`verify`")


def test_the_result_is_the_compiled_one(every_way):
    clients, fed_avg = programs.make_clients([5, 0, 9]), programs.make_fed_avg()
    got = tff_xla.verify(fed_avg, WEIGHTS, data=(iter(c) for c in clients))
    programs.assert_close(got, programs.numpy_fed_avg(WEIGHTS, clients))
    programs.assert_close(got, fed_avg(WEIGHTS, clients), 0, 0)


def test_a_fault_in_a_padding_rule_is_traced_to_its_step_and_client(
    compiled, monkeypatch
):
    monkeypatch.setitem(
        registry.RULES, "reduce_max", lambda op: op.bind(op.masked(0, 0))
    )

    @tff_xla.computation(ROWS)
    def halved(x):
        return x / 2

    @tff_xla.computation(ROWS)
    def largest(x):
        return x.max()

    @fl.federated_computation(at_clients(ROWS))
    def highest(x):
        return fl.federated_max(fl.federated_map(largest, fl.federated_map(halved, x)))

    data = tff_xla.Population({"a": [1.5], "b": [-3, -5, -7], "c": [-3], "d": [-1, -9]})
    with pytest.raises(AssertionError, match=r"On client 2 \(id 'c'\): .*largest") as e:
        tff_xla.verify(highest, data)
    assert "0.0, not -1.5" in str(e.value)


def test_a_fault_that_only_the_whole_program_has_is_found(compiled, monkeypatch):
    total = fl.federated_computation(
        lambda x: fl.federated_sum(x), at_clients(np.int32)
    )
    own, run = ways.create().program(total).runner, plan_runner.Runner.run
    monkeypatch.setattr(
        own, "run", lambda *args: {v: x + 1 for v, x in run(own, *args).items()}
    )
    with pytest.raises(AssertionError, match=r"`federated_sum` .* 4, not 3"):
        tff_xla.verify(total, [1, 2])


@pytest.mark.slow
def test_cancellation_and_nans_are_no_faults(compiled):
    def centred(x):
        return (x - x.mean()).sum(), jnp.log(x - 100), x / 0

    rng = np.random.default_rng(0)
    data = [rng.normal(100, size=n).astype(np.float32) for n in (70, 300, 513)]
    got = tff_xla.verify(programs.on_each(centred, ROWS), data)
    assert all(abs(total) < 0.1 for total, _, _ in got)
    pixels = [rng.integers(256, size=n) for n in (37, 100, 75)]
    got = tff_xla.verify(programs.on_each(centred, ROWS), pixels)
    assert all(abs(total) < 0.1 for total, _, _ in got)


def test_code_that_jax_can_only_trace_is_checked(compiled):
    def total(x):
        start = jax.lax.fori_loop(0, 3, lambda i, t: t + i.astype(np.float32), 0.0)
        return jax.lax.scan(lambda t, e: (t + e, None), start, x)[0]

    assert tff_xla.verify(programs.on_each(total, ROWS), [[], [1, 2]]) == [3, 6]


def test_unseeded_randomness_is_left_out_with_a_warning(compiled):
    @tff_xla.computation(np.float32)
    def noisy(x):
        return x + (effects.fresh_bits()[0] % 1000).astype(np.float32)

    @fl.federated_computation(at_clients(np.float32))
    def total(x):
        return fl.federated_sum(fl.federated_map(noisy, x))

    with pytest.warns(RuntimeWarning, match="could not check .*noisy"):
        assert tff_xla.verify(total, [0] * 8) < 8000


def test_a_draw_from_numpy_in_a_local_computation_is_a_difference(compiled):
    np.random.seed(0)
    shifted = programs.on_each(lambda x: x + np.random.normal(), np.float32)
    with pytest.raises(AssertionError, match="side effects in Python"):
        tff_xla.verify(shifted, [1.0, 2.0])


def test_a_seeded_key_is_checked(compiled):
    def draw(seed):
        return jax.random.uniform(jax.random.key(seed))

    got = tff_xla.verify(programs.on_each(draw, np.int32), [1, 2])
    assert got == [draw(1), draw(2)]


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="`verify` takes a computation"):
        tff_xla.verify(print, 1)
