"""Whatever changes after a definition, the function means the same, or says so."""

import collections
import contextvars
import enum
import functools
import io
import logging
import os
import queue
import random
import sys
import tempfile
import threading
import types
import weakref

import federated_language as fl
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import tff_xla
from tests import programs
from tests.frontends import test_closures
from tests.programs import ROWS
from tff_xla import learning

pytestmark = pytest.mark.usefixtures("compiled")

EXAMPLES = fl.SequenceType(np.float32)
NAME = "TFF_XLA_TEST_RATE"


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setenv(NAME, "0")
    monkeypatch.setitem(sys.modules, "my_settings", types.ModuleType("my_settings"))


# As in `test_closures`, each returns a function that multiplies by a rate, and one that
# sets it. No copy of Python objects finds most of these.


def through(get, set_rate):
    return lambda x: get() * x, set_rate


def environment():
    return through(
        lambda: float(os.environ[NAME]), lambda x: os.environ.update({NAME: str(x)})
    )


def imported():
    def get():
        import my_settings

        return my_settings.rate

    return through(get, functools.partial(setattr, sys.modules["my_settings"], "rate"))


def attribute(holder):
    return through(lambda: holder.rate, functools.partial(setattr, holder, "rate"))


def item(holder, key=0):
    return through(
        lambda: float(holder[key]), functools.partial(holder.__setitem__, key)
    )


def cached():
    rates = queue.SimpleQueue()
    get = functools.lru_cache(rates.get)
    return through(get, lambda rate: (rates.put(rate), get.cache_clear(), get()))


def context_variable():
    variable = contextvars.ContextVar("rate")
    return through(variable.get, variable.set)


def file(opened):
    def get():
        opened.seek(0)
        return float(opened.read())

    def set_rate(rate):
        opened.seek(0)
        opened.write(str(rate))

    weakref.finalize(get, opened.close)
    return through(get, set_rate)


def by_name():
    return through(lambda: eval("test_closures.RATE"), test_closures.global_name()[1])


def pytree_method():
    fn, set_rate = test_closures.cell()

    @flax.struct.dataclass
    class Layer:
        def __call__(self, x):
            return fn(x)

    return Layer(), set_rate


def nnx_method():
    fn, set_rate = test_closures.cell()

    class Layer(nnx.Module):
        def __call__(self, x):
            return fn(x)

    layer = Layer()
    return lambda x: layer(x), set_rate


def injected():
    fn, set_rate = test_closures.cell()
    optimizer = optax.inject_hyperparams(optax.sgd)(lambda count: fn(-1.0))
    return lambda x: optimizer.update(x, optimizer.init(x))[0], set_rate


def weak():
    holder = test_closures.Scaler()
    reference = weakref.ref(holder)
    return through(lambda: reference().rate, functools.partial(setattr, holder, "rate"))


def read_only():
    rates = {}
    view = types.MappingProxyType(rates)
    return through(lambda: view["rate"], functools.partial(rates.__setitem__, "rate"))


def hidden_array():
    """The trace holds the very array."""
    holder = collections.deque([np.zeros(1, np.float32)])
    return lambda x: holder[0] * x, holder[0].fill


def dispatched():
    scale = functools.singledispatch(lambda x: x)
    return (
        lambda x: scale(0) * x,
        lambda rate: scale.register(int, lambda _: rate),
    )


def new_code():
    def get(): ...

    def set_rate(rate):
        get.__code__ = eval(f"lambda: {rate}").__code__

    return lambda x: get() * x, set_rate


def other_operation():
    holder = collections.deque([None])

    def set_rate(rate):
        holder[0] = lambda x: functools.reduce(jnp.add, [x] * int(rate))

    return lambda x: holder[0](x), set_rate


def behind(wrapper):
    fn, set_rate = environment()
    wrapped = collections.deque([test_closures.WRAPPERS[wrapper](fn)])
    return lambda x: wrapped[0](x), set_rate


class Closing:
    def __del__(self): ...


WAYS = {
    "environment variable": environment,
    "import in the function": imported,
    "lru_cache": cached,
    "context variable": context_variable,
    "thread local": lambda: attribute(threading.local()),
    "object of a library": lambda: attribute(logging.Formatter()),
    "attribute of a function": lambda: attribute(lambda: None),
    "attribute of an enum": lambda: attribute(enum.Enum("Mode", "fast").fast),
    "attribute of an exception": lambda: attribute(KeyError()),
    "object with __del__": lambda: attribute(Closing()),
    "deque": lambda: item(collections.deque([0])),
    "array of objects": lambda: item(np.zeros(1, object)),
    "masked array": lambda: item(np.ma.zeros(1)),
    "pandas": lambda: item(pd.Series([0.0])),
    "memory view": lambda: item(memoryview(bytearray(8)).cast("d")),
    "file": lambda: file(tempfile.TemporaryFile("w+")),  # noqa: SIM115
    "text buffer": lambda: file(io.StringIO()),
    "eval": by_name,
    "method of a pytree": pytree_method,
    "method of an NNX module": nnx_method,
    "injected schedule": injected,
    "weak reference": weak,
    "mapping proxy": read_only,
    "hidden array": hidden_array,
    "single dispatch": dispatched,
    "replaced code": new_code,
    "other operations": other_operation,
    **{
        f"behind {name}": functools.partial(behind, name)
        for name in ("jit", "checkpoint", "cond", "custom_vjp", "grad")
    },
}


def summed(fn):
    def total(examples):
        return examples.batch(2).reduce(0.0, lambda total, x: total + fn(x).sum())

    return total


@pytest.mark.parametrize("way", WAYS)
def test_a_typed_computation_gives_the_value_of_its_definition(way):
    fn, set_rate = WAYS[way]()
    set_rate(2.0)
    fixed = tff_xla.computation(fn, fl.TensorType(np.float32, [3]))
    rows, examples = (
        tff_xla.computation(fn, ROWS),
        tff_xla.computation(summed(fn), EXAMPLES),
    )
    all_three = fl.federated_computation(
        lambda a, b, c: (fixed(a), rows(b), examples(c)),
        *(comp.type_signature.parameter for comp in (fixed, rows, examples)),
    )
    set_rate(5.0)
    x = np.ones(3, np.float32)
    programs.assert_close(list(all_three(x, x, x)), [2 * x, 2 * x, 6])


@pytest.mark.parametrize("way", WAYS | test_closures.HOLDERS)
def test_where_the_first_trace_does_not_serve_a_change_is_never_silent(way):
    fn, set_rate = (WAYS | test_closures.HOLDERS)[way]()
    set_rate(2.0)
    exact = tff_xla.computation(lambda x: fn(x)[: len(x)], ROWS)
    polymorphic = tff_xla.computation(fn)
    polymorphic.fn_for_argument_type(fl.TensorType(np.float32, [1]))
    set_rate(5.0)
    for comp in exact, polymorphic:
        try:
            with jax.disable_jit():  # To spare the time of compiling.
                assert comp(np.ones(3, np.float32)).tolist() == [2, 2, 2]
        except ValueError as error:
            assert way not in test_closures.HOLDERS
            assert "has changed since it was defined" in str(error)


def shuffled_steps(examples, rate):
    def epoch(number, w):
        batches = examples.shuffle(jax.random.key(number)).repeat(2).batch(3)
        return batches.take(number + 2).reduce(
            w, lambda w, x: w / 2 + rate() * x.mean()
        )

    return jax.lax.fori_loop(0, 2, epoch, 0.0) + examples.length


PROGRAMS = {
    "sizes": lambda x, rate: rate() * x[1:].sum() / (0.8 * x.shape[0]) + x.size // 2,
    "shapes": lambda x, rate: rate() * jnp.outer(x, jnp.arange(x.shape[0])).ravel(),
    "scan": lambda x, rate: jax.lax.scan(lambda s, a: (s * rate() + a, s), 0.0, x)[1],
    "gradient": lambda x, rate: jax.grad(lambda x: jax.nn.relu(rate() * x).max())(x),
    "loop over a sequence": shuffled_steps,
    "sequence": lambda xs, rate: xs.take(3).batch(2).map(lambda x: rate() * x),
    "branch": lambda xs, rate: jax.lax.cond(
        xs.length > 2, lambda: xs.reduce(rate(), jnp.add), lambda: jnp.float32(1)
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_first_trace_serves_clients_of_all_sizes(name):
    fn, rates = PROGRAMS[name], collections.deque([2.0])
    spec = EXAMPLES if "sequence" in name or name == "branch" else ROWS
    changed = programs.on_each(lambda x: fn(x, lambda: rates[0]), spec)
    plain = programs.on_each(lambda x: fn(x, lambda: 2.0), spec)
    rates[0] = 5.0
    clients = [np.arange(1, n + 1, dtype=np.float32) for n in (2, 5)]
    with jax.disable_jit():
        want = list(plain(clients))
        programs.assert_close(list(changed(clients)), want)
    programs.assert_close(list(changed(clients)), want)


def test_a_size_that_the_first_trace_does_not_cover_is_refused():
    fn, set_rate = environment()
    total = tff_xla.computation(lambda x: fn(x).sum() + (x.shape[0] == 0), ROWS)
    assert total(np.ones(0)) == 1
    set_rate(5.0)
    with pytest.raises(ValueError, match="has changed"):
        total(np.ones(2**16 + 1))


@pytest.mark.parametrize("spec", [fl.TensorType(np.float32, [3]), ROWS], ids=str)
def test_a_custom_derivative_that_is_traced_late(spec):
    fn, set_rate = environment()
    set_rate(2.0)
    same, scale = jax.custom_vjp(lambda x: x), collections.deque([1.0])
    same.defvjp(lambda x: (x, None), lambda _, g: (fn(g),))
    comps = [
        tff_xla.to_jax(tff_xla.computation(lambda x: scale[0] * same(x).sum(), spec))
        for _ in range(2)
    ]
    scale[0] = 7.0
    assert jax.grad(comps[0])(jnp.ones(3)).tolist() == [2, 2, 2]
    comps[1](jnp.ones(3))
    set_rate(5.0)
    with pytest.raises(ValueError, match="has changed"):
        jax.grad(comps[1])(jnp.ones(3))


def test_work_that_only_the_first_trace_does_is_no_change():
    ready = threading.Event()

    @tff_xla.computation
    def split(key, x):
        if not ready.is_set():
            jnp.sin(x + np.ones(1))
            ready.set()
        return jax.random.split(key)[0], x

    for x in 1.0, 2:
        assert split(jax.random.key(0), x)[1] == x


def test_a_draw_in_python_is_made_once():
    comp = tff_xla.computation(lambda x: random.random() * x, ROWS)
    assert comp([1.0])[0] == comp([1.0, 1.0, 1.0])[0]


@pytest.mark.parametrize("spec", [fl.TensorType(np.float32, [2]), ROWS], ids=str)
def test_jaxs_settings_around_a_call_are_no_change(spec):
    comp = tff_xla.to_jax(tff_xla.computation(lambda x: x[: len(x)] @ x, spec))
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in jax.jit(comp).lower(jnp.ones(2)).as_text()


def test_an_injected_schedule_sees_its_variables_as_they_were():
    model, processes = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0]), []
    for rate in 0.1, 0.5:
        optimizer = optax.inject_hyperparams(optax.sgd)(lambda n: rate * 0.9**n)  # noqa: B023
        processes.append(learning.fed_avg(model, optimizer, batch_size=2))
    state, _ = processes[0].next(processes[0].initialize(), [[4.0] * 3])
    assert state.params == pytest.approx(0.4 + 0.09 * 3.6)
