"""A local computation sees its Python variables as they were when it was defined."""

import argparse
import collections
import dataclasses
import functools
import types

import federated_language as fl
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import tff_xla
from tests import programs
from tests.programs import ROWS

pytestmark = pytest.mark.usefixtures("compiled")
RATE = 2.0


def ones(size):
    return np.ones(size, np.float32)


# Each of these returns a function that multiplies by a rate, and one that sets it.


def cell():
    rate = None

    def set_rate(new):
        nonlocal rate
        rate = new

    return lambda x: rate * x, set_rate


def global_name():
    return lambda x: RATE * x, functools.partial(globals().__setitem__, "RATE")


def in_module(name):
    module = types.ModuleType("settings")
    exec("def scale(x): return RATE * x", vars(module))
    fn = {"function": lambda x: module.scale(x), "value": lambda x: module.RATE * x}
    return fn[name], functools.partial(setattr, module, "RATE")


def attribute(config):
    return lambda x: config.rate * x, functools.partial(setattr, config, "rate")


def item(config, key):
    return lambda x: config[key] * x, functools.partial(config.__setitem__, key)


def nested():
    config = {"layers": [(argparse.Namespace(rates=ones(2)),)]}
    inner = config["layers"][0][0]
    return lambda x: config["layers"][0][0].rates[1] * x, inner.rates.fill


def argument(bind):
    def scale(x, rates=None):
        return rates[0] * x

    rates = [None]
    return bind(scale, rates), functools.partial(rates.__setitem__, 0)


def with_default(fn, rates):
    return lambda x, rates=rates: fn(x, rates)


class Scaler:
    def __call__(self, x):
        return self.factor * x

    @property
    def factor(self):
        return self.rate

    def scale(self, x):
        return self(x)


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 0


class AttributeDict(dict):
    def __init__(self):
        self.__dict__ = self


def scaler(pick):
    made = Scaler()
    return pick(made), functools.partial(setattr, made, "rate")


def class_attribute(pick):
    class Config:
        rate = None

    return attribute(pick(Config))[0], attribute(Config)[1]


def methods():
    fn, set_rate = cell()

    class Base:
        def __call__(self, x):
            return fn(x) / 4

    class Middle(Base):
        def __call__(self, x):
            return 2 * super(Middle, self).__call__(x) + 0 * fn(x)  # noqa: UP008

    class Last(Middle):
        def __call__(self, x):
            return 2 * super().__call__(x)

    return Last(), set_rate


def linen_module():
    fn, set_rate = cell()

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return fn(x) * self.param("w", lambda _: 0.0)

    net = Net()
    return lambda x: net.apply({"params": {"w": 1.0}}, x), set_rate


def nnx_module():
    net = nnx.Linear(1, 1, rngs=nnx.Rngs(0))

    def set_rate(rate):
        nnx.update(net, {"kernel": jnp.full((1, 1), rate)})

    return lambda x: net(x[:, None])[:, 0], set_rate


def schedule():
    fn, set_rate = cell()
    optimizer = optax.sgd(lambda count: fn(-1.0))
    return lambda x: optimizer.update(x, optimizer.init(x))[0], set_rate


HOLDERS = {
    "cell": cell,
    "global": global_name,
    "another module's function": lambda: in_module("function"),
    "another module's value": lambda: in_module("value"),
    "namespace": lambda: attribute(types.SimpleNamespace()),
    "slots": lambda: attribute(Slotted()),
    "attribute dict": lambda: attribute(AttributeDict()),
    "dict": lambda: item({}, "rate"),
    "default dict": lambda: item(collections.defaultdict(float), "rate"),
    "user dict": lambda: item(collections.UserDict(), "rate"),
    "list": lambda: item([0], 0),
    "array": lambda: item(ones(3)[::2], 1),
    "nested": nested,
    "partial": lambda: argument(lambda fn, x: functools.partial(fn, rates=x)),
    "default": lambda: argument(with_default),
    "callable": lambda: scaler(lambda made: made),
    "method": lambda: scaler(lambda made: made.scale),
    "class": lambda: class_attribute(lambda cls: cls),
    "class of an object": lambda: class_attribute(lambda cls: cls()),
    "inherited methods": methods,
    "linen": linen_module,
    "nnx": nnx_module,
    "optax": schedule,
}


def with_custom_vjp(fn):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (fn(g),))
    return jax.grad(lambda x: same(x).sum())


def held(fn):
    holder = types.SimpleNamespace(fn=jax.jit(fn))
    return lambda x: holder.fn(x)


WRAPPERS = {
    "plain": lambda fn: fn,
    "jit": jax.jit,
    "static": lambda fn: functools.partial(
        jax.jit(lambda n, x: fn(x) if n else x, static_argnums=0), 1
    ),
    "held jit": held,
    "grad": lambda fn: jax.grad(lambda x: fn(x).sum()),
    "partial": functools.partial,
    "checkpoint": jax.checkpoint,
    "cond": lambda fn: lambda x: jax.lax.cond(x[0] > 0, fn, jnp.abs, x),
    "custom_vjp": with_custom_vjp,
}
CASES = [(holder, "plain") for holder in HOLDERS]
CASES += [("cell", wrapper) for wrapper in WRAPPERS if wrapper != "plain"]
CASES += [(holder, "jit") for holder in ("global", "array", "dict", "callable")]


@pytest.mark.parametrize(("holder", "wrapper"), CASES)
def test_each_computation_keeps_the_rate_of_its_definition(holder, wrapper):
    fn, set_rate = HOLDERS[holder]()
    fn = WRAPPERS[wrapper](fn)
    set_rate(9.0)
    jax.eval_shape(lambda x: fn(x), ones(2))  # JAX keeps this trace.
    set_rate(2.0)
    typed = tff_xla.computation(fn, ROWS)
    set_rate(3.0)
    polymorphic = tff_xla.computation(fn)
    assert polymorphic(ones(2)).tolist() == [3, 3]
    set_rate(5.0)
    assert typed(ones(2)).tolist() == [2, 2]
    assert polymorphic(ones(1)).tolist() == [3]


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["cell", "nested"])
def test_on_clients_stepwise_and_under_to_jax(holder):
    fn, set_rate = HOLDERS[holder]()
    set_rate(2.0)
    helper = jax.jit(fn)
    run = programs.on_each(lambda x: helper(x).sum(), ROWS)
    traceable = tff_xla.to_jax(run)
    assert traceable(ones((2, 3))).tolist() == [6, 6]
    set_rate(5.0)
    assert list(run([ones(11), ones(13)])) == [22, 26]
    assert jax.jit(traceable)(ones((2, 3))).tolist() == [6, 6]
    with jax.disable_jit():
        assert list(run([ones(4)])) == [8]


def test_a_polymorphic_computation_keeps_its_loop_variable():
    comps = [tff_xla.computation(lambda x: rate * x) for rate in (1, 2, 3)]  # noqa: B023
    assert [comp(np.float32(1)) for comp in comps] == [1, 2, 3]


def test_a_name_without_a_value_keeps_its_first():
    comp = tff_xla.computation(lambda x: power(x, 2))

    @functools.partial(jax.jit, static_argnums=1)
    def power(x, n):
        return rate * power(x, n - 1) if n else x

    rate = 2
    assert comp(ones(1)) == 4
    rate = 5
    assert comp(ones(2)).tolist() == [4, 4]


def test_an_error_names_what_has_changed():
    config = {}
    comp = tff_xla.computation(lambda x: config["rate"] * x)
    config["rate"] = 2
    with pytest.raises(KeyError, match="sees `config` as when it was defined"):
        comp(1.0)


CALLS = 0


def test_what_a_computation_changes_itself_is_shared():
    shapes, counts, rate = [], types.SimpleNamespace(n=0, table=ones(1)), 2

    def fn(x):
        global CALLS
        CALLS += 1
        counts.n += 1
        shapes.append(x.shape)
        return rate * counts.table * x

    comp = tff_xla.computation(fn)
    comp(ones(1))
    rate, counts.n = 5, 0
    shapes.clear()
    before = CALLS
    assert comp(ones(2)).tolist() == [2, 2]
    assert (2,) in shapes and len(shapes) == counts.n == CALLS - before


@pytest.mark.parametrize("spec", [(), (ROWS,)], ids=["polymorphic", "typed"])
def test_what_a_callback_reaches_is_shared(spec):
    def note(into, x):
        into.append(float(x))

    seen, also, last = [], [], ones(1)
    host = types.SimpleNamespace(offset=0, rate=2)

    def fn(x):
        scalar = jax.ShapeDtypeStruct((), np.float32)
        offset = jax.pure_callback(lambda: np.float32(host.offset), scalar)
        for callback in seen.append, functools.partial(note, also), last.fill:
            jax.debug.callback(callback, x.sum())
        return x.sum() + offset

    comp = tff_xla.computation(fn, *spec)
    seen.append(0)
    for size in 1, 2, 50:
        host.offset = 100 * size
        assert comp(ones(size)) == 101 * size
        jax.effects_barrier()
    assert (seen, also, last) == ([0, 1, 2, 50], [1, 2, 50], [50])


def test_objects_that_have_not_changed_keep_their_identity():
    @flax.struct.dataclass
    class State:
        w: object
        static: object = flax.struct.field(pytree_node=False)

    rate, net = 0.1, linen.Dense(1)
    static = net.apply, optax.sgd(lambda count: rate), Scaler(), jax.nn.relu
    made = tff_xla.computation(lambda: State(0.0, static))()
    assert jax.tree.structure(made) == jax.tree.structure(State(0.0, static))


def test_a_change_that_a_pytrees_method_sees_is_named():
    rate = 2

    @flax.struct.dataclass
    class Layer:
        def __call__(self, x):
            return rate * x

    typed, polymorphic = (
        tff_xla.computation(Layer(), ROWS),
        tff_xla.computation(Layer()),
    )
    rate = 5
    assert typed(ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"`rate` changed .* class `Layer`"):
        polymorphic(1.0)


def test_a_sequences_functions_keep_their_variables():
    config = {"rate": 2}

    @tff_xla.computation(fl.SequenceType(np.float32))
    def scaled(data):
        return data.map(lambda x: config["rate"] * x)

    config["rate"] = 5
    assert scaled([1, 2]) == [2, 4]
