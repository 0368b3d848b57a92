"""Errors that lead to the user's line and client, prints, and callbacks."""

import asyncio
import pathlib
import subprocess
import sys
import traceback

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, at_clients, on_each

SCALAR = jax.ShapeDtypeStruct((), np.float32)
BATCHES = fl.SequenceType(ROWS)


def report(error):
    return "".join(traceback.format_exception(error))


@tff_xla.computation(BATCHES)
def mean_log(batches):
    def step(state, x):
        logs = jnp.log(x)
        return state[0] + logs.sum(), state[1] + x.shape[0]

    total, count = batches.reduce((jnp.float32(0), jnp.float32(0)), step)
    return jnp.where(count > 0, total / count, 0), count


@fl.federated_computation(at_clients(BATCHES))
def overall_mean(data):
    return fl.federated_mean(*fl.federated_map(mean_log, data))


@pytest.mark.parametrize(
    ("flag", "culprit", "name"),
    [
        (jax.debug_nans, -1, "nan"),
        pytest.param(jax.debug_infs, 0, "inf", marks=pytest.mark.slow),
    ],
)
def test_a_bad_value_names_its_client_and_line(every_way, flag, culprit, name):
    # The client without data makes a NaN of its own, and masks it.
    data = {"ann": [], "bob": [[1, 2], [4]], "cy": [[1, 2], [culprit]], "di": [[8, 1]]}
    population = tff_xla.Population(data)
    with flag(True):
        assert overall_mean(population[["ann", "bob"]]) == pytest.approx(np.log(2))
        with pytest.raises(FloatingPointError) as caught:
            overall_mean(population[["di", "ann", "cy"]])
    assert str(caught.value) == (
        f"On client 2 (id 'cy'): invalid value ({name}) encountered in `mean_log`."
    )
    assert "logs = jnp.log(x)" in report(caught.value)


@pytest.mark.slow
def test_padding_in_client_results_raises_no_alarm(every_way):
    scale = on_each(lambda x: jnp.log(x) * x / x, ROWS)
    with jax.debug_nans(True), jax.debug_infs(True):
        got = scale(scale([[3, 4, 5], [], [9]])[::-1])
        want = [np.log(np.log(x)) for x in ([9], [], [3, 4, 5])]
        programs.assert_close(got, want)
        with pytest.raises(FloatingPointError, match=r"client 1: .*in the argument"):
            scale([[3, 4, 5], [np.nan], [9]])


def test_bad_values_that_no_client_made(compiled):
    total = fl.federated_computation(fl.federated_sum, at_clients(np.float32))
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match=r"^invalid .*federated_mean"):
            overall_mean([[], []])
        with pytest.raises(FloatingPointError, match=r"client 1: .*federated_sum"):
            total([1, np.inf, -np.inf])


def test_subrounds_name_the_client_of_the_whole_cohort():
    worker = tff_xla.create_async_local_xla_execution_context(mesh=ways.mesh(1))
    context = tff_xla.native.create_mergeable_comp_execution_context([worker], 2)
    population = tff_xla.Population({5: [[1]], 6: [[1]], 7: [[1]], 8: [[-1]]})
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match=r"client 3 \(id 8\)"):
            context.invoke(overall_mean, population)
        with pytest.raises(FloatingPointError, match="client 1:"):
            asyncio.run(worker.invoke(overall_mean, [[[1]], [[-1]]]))


def test_errors_while_tracing_show_the_line(every_way):
    with pytest.raises(TypeError) as caught:
        tff_xla.computation(lambda x: x.reshape(5, 7), np.float32)
    assert "x.reshape(5, 7)" in report(caught.value)

    def product(pair):
        x, y = pair
        return x @ y

    with pytest.raises((TypeError, ValueError), match="client 1") as caught:
        on_each(product, (ROWS, ROWS))([([1], [2]), ([1, 2], [1, 2, 3])])
    line = product.__code__.co_firstlineno + 2
    assert f'{__file__}", line {line}' in report(caught.value)


def test_an_error_about_the_result_shows_the_definition():
    def text():
        return object()

    with pytest.raises(TypeError) as caught:
        tff_xla.computation(text)
    assert f'{__file__}", line {text.__code__.co_firstlineno}' in report(caught.value)


def test_a_failed_check_shows_the_line_and_the_id(every_way):
    def repeated(numbers):
        return numbers.repeat(numbers.length - 2).length

    with pytest.raises(ValueError, match=r"client 1 \(id 'bob'\)") as caught:
        population = tff_xla.Population({"ann": [1, 2], "bob": [1]})
        on_each(repeated, fl.SequenceType(np.int32))(population)
    line = repeated.__code__.co_firstlineno + 1
    assert f'{__file__}", line {line}' in report(caught.value)


def test_a_debugger_sees_values_and_the_modules_names():
    seen = []

    def stop(x):
        frame = sys._getframe()
        if not isinstance(x, jax.core.Tracer):
            seen.append(eval("float(np.sum(x))", frame.f_globals, frame.f_locals))
        return x

    with ways.stepwise():
        on_each(stop, ROWS)([[1, 2], [4]])
    assert seen == [3, 4]


CALLBACKS = {
    "debug": lambda f, x: jax.debug.callback(f, x) or 1,
    "ordered": lambda f, x: jax.debug.callback(f, x, ordered=True) or 1,
    "io": lambda f, x: io_callback(f, SCALAR, x),
    "pure": lambda f, x: jax.pure_callback(f, SCALAR, x),
}


@pytest.mark.parametrize("kind", CALLBACKS)
def test_a_callback_sees_each_real_batch_once(every_way, kind):
    seen, data = [], [[[1, 2], [3]], [], [[4, 5], [6, 7], [8]], [[9]], [[10, 11]]]

    def record(x):
        seen.append(x.tolist())
        return np.float64(1)

    def count(batches):
        return batches.reduce(0.0, lambda n, x: n + CALLBACKS[kind](record, x))

    assert on_each(count, BATCHES)(data) == [2, 0, 3, 1, 1]
    jax.effects_barrier()
    assert sorted(seen) == [batch for client in data for batch in client]
    if kind == "ordered":
        assert [batch for batch in seen if batch in data[2]] == data[2]


def test_a_callback_in_a_short_batch_is_not_repeated(compiled):
    seen = []

    def record(x):
        return jax.pure_callback(lambda x: seen.append(int(x)) or x, SCALAR, x)

    def total(numbers):
        return numbers.map(record).batch(2).reduce(0.0, lambda t, x: t + x.sum())

    assert on_each(total, fl.SequenceType(np.float32))([[1, 2, 3], [4]]) == [6, 4]
    assert sorted(seen) == [1, 2, 3, 4]


@pytest.mark.parametrize("ordered", [False, True])
def test_prints(every_way, capsys, ordered):
    def show(x):
        jax.debug.print("{} of {n}", x, n=x.shape[0], ordered=ordered)
        return x

    list(on_each(show, fl.TensorType(np.int64, [None]))([[1, 2], [], [2**40]]))
    jax.effects_barrier()
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["[1 2] of 2", f"[{2**40}] of 1", "[] of 0"]


@pytest.mark.slow
def test_a_callback_keeps_64_bits(every_way):
    def increment(x):
        return jax.pure_callback(lambda x: np.asarray(x) + 1, jax.typeof(x), x)

    with jax.enable_x64(True):
        incremented = on_each(increment, np.int64)
    assert incremented([2**40, -3]) == [2**40 + 1, -2]

    def upper_half(x):
        return jax.pure_callback(lambda x: np.float32(int(x) >> 32), SCALAR, x)

    assert on_each(upper_half, np.int64)([2**40]) == [256]


def test_an_ordered_print_of_a_key(compiled, capsys):
    key = jax.random.key(7)
    show = on_each(
        lambda k: jax.debug.print("{}", k, ordered=True) or 0, tff_xla.type_of(key)
    )
    list(show([key]))
    jax.effects_barrier()
    assert capsys.readouterr().out == "[0 7]\n"


def test_a_callback_on_a_mesh_of_two_axes_runs_stepwise():
    mesh = jax.sharding.Mesh(ways.mesh(1).devices[None], ("clients", "model"))
    context = tff_xla.create_sync_local_xla_execution_context(mesh=mesh)
    negate = on_each(lambda x: jax.pure_callback(np.negative, x, x), np.int32)
    with pytest.warns(tff_xla.FallbackWarning, match="pure_callback"):
        assert context.invoke(negate, [1, 2]) == [-1, -2]


FAILING_CALLBACK = """
import federated_language as fl, jax, numpy as np, tff_xla
jax.config.update("jax_num_cpu_devices", 2)
tff_xla.set_sync_local_xla_execution_context()

def positive(x):
    assert x > 0, "not positive"
    return x

checked = tff_xla.computation(lambda x: jax.pure_callback(positive, x, x), np.int32)
total = fl.federated_computation(
    lambda x: fl.federated_sum(fl.federated_map(checked, x)),
    fl.FederatedType(np.int32, fl.CLIENTS),
)
try:
    int(total([1, -1]))
except Exception as error:
    print("not positive" in str(error), total([1, 2]))
"""


@pytest.mark.slow
def test_a_callback_that_raises_leaves_no_device_waiting():
    done = subprocess.run(
        [sys.executable, "-c", FAILING_CALLBACK],
        cwd=pathlib.Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout == "True 3\n", done.stderr
