"""One test for each use of JAX's internals. The name of a failure says what changed."""

import ast
import functools
import pathlib
import re
import subprocess
import sys

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import io_callback
from jax.extend import core

import tff_xla
from tff_xla._src.base import compat, jaxprs
from tff_xla._src.runtime.devices import meshes
from tff_xla._src.runtime.execution import xla_options

X = np.arange(3, dtype=np.float32)


def equation(name, fn, *args):
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    return next((e for e in jaxprs.walk(jaxpr) if e.primitive.name == name), None)


def test_only_compat_imports_jax_s_internals():
    private = re.compile(r"\b(jax\._src|jax\.interpreters|jaxlib)\b")
    users = {
        path.name
        for path in pathlib.Path(tff_xla.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        and private.search(ast.unparse(node))
    }
    assert users == {"compat.py"}


def test_backends_have_started():
    code = (
        "import jax\n"
        "from tff_xla._src.base.compat import backends_have_started as started\n"
        "assert not started(); jax.devices(); assert started()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_allow_explicit_x64():
    with jax.enable_x64(False), compat.allow_explicit_x64():
        assert (jnp.ones(1, np.int64).dtype, jnp.arange(1).dtype) == ("int64", "int32")


def test_is_tracing():
    assert not compat.is_tracing() and jax.jit(compat.is_tracing)()


def test_jitted_function_and_jit_like():
    jitted = jax.jit(jnp.power, static_argnums=1)
    assert compat.jitted_function(jitted) is jnp.power
    assert compat.jit_like(jitted, lambda x, name: x * len(name))(2, "abc") == 6


def test_terms():
    a, b = export.symbolic_shape("a, b")
    found = dict(compat.terms(3 * a**2 + 5 * (a // b) + 7))
    assert [(f.var, power) for f, power in found[3]] == [("a", 2)] and not found[7]
    [(quotient, _)] = found[5]
    assert (quotient.var, quotient.operation) == (None, "floordiv")
    assert list(quotient.operands) == [a, b]


def test_size_class_has_the_methods_that_are_wrapped():
    [n] = export.symbolic_shape("n")
    assert {type(n), type(n // 2 + 1)} == {compat.size_class()}
    names = "__eq__ __ge__ __hash__ __mul__ __rtruediv__ __str__ min max rmin rmax"
    assert set(names.split()) <= set(vars(compat.size_class()))
    assert jax.core.Tracer.__len__


def test_pose_as():
    class Number:
        pass

    compat.pose_as(Number, lambda _: int)
    assert isinstance(Number(), int)


def test_accept_as_operand():
    class Half:
        aval = jax.core.ShapedArray((), np.float32)
        dtype = aval.dtype

        def dimension_as_value(self):
            return jnp.float32(0.5)

    compat.accept_as_operand(Half)
    assert jax.jit(lambda x: lax.add(x, Half()))(1.0) == 1.5


def test_opened_and_pruned():
    jaxpr, consts = compat.opened(jax.make_jaxpr(lambda x, y: (-y, x * X)[1])(X, X))
    assert [np.shape(const) for const in consts] == [(3,)]
    assert [e.primitive.name for e in compat.pruned(jaxpr).eqns] == ["mul"]
    assert len(compat.pruned(jaxpr).invars) == len(jaxpr.invars)


def test_bind():
    eqn = equation("custom_jvp_call", jax.nn.relu, X)
    np.testing.assert_array_equal(compat.bind(eqn, [X - 1]), [[0, 0, 1]])
    eqn = equation("integer_pow", lambda x: x**2, X)
    np.testing.assert_array_equal(compat.bind(eqn, [X], y=3), [X**3])


def test_settings_of():
    with jax.threefry_partitionable(False):
        eqn = equation("neg", lambda x: lax.neg(x), X)
    with compat.settings_of(eqn):
        assert not jax.config.jax_threefry_partitionable


def test_source_of():
    line, eqn = sys._getframe().f_lineno, equation("neg", lambda x: lax.neg(x), X)

    def again(x):
        with compat.source_of(eqn):
            return lax.abs(x)

    assert (__file__, line) in compat.frames_of(equation("abs", again, X))


def test_frames_of():
    line, eqn = sys._getframe().f_lineno, equation("neg", lambda x: lax.neg(x), X)
    assert next(f for f in compat.frames_of(eqn) if f[0] == __file__)[1] == line


def test_scan_counts():
    def fn(a, b, c):
        return lax.scan(lambda carry, x: (carry[::-1], a * x), (b, c), X)

    assert compat.scan_counts(equation("scan", fn, 1.0, X, X)) == (1, 2)


def test_platforms_of():
    fn = functools.partial(lax.platform_dependent, tpu=jnp.sin, default=jnp.cos)
    platforms = compat.platforms_of(equation("cond", fn, X))
    assert list(map(list, platforms)) == [["tpu"], ["default"]]
    plain = equation("cond", lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x), 1.0)
    assert not compat.platforms_of(plain)


def test_prevents_cse():
    fn = jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)))
    assert not compat.prevents_cse(equation("remat2", fn, 1.0))
    assert compat.prevents_cse(equation("remat2", jax.grad(fn), 1.0))
    assert not compat.prevents_cse(equation("sin", fn, 1.0))


def test_solver_of():
    def fn(a, c, b):
        return lax.custom_linear_solve(lambda x: a * x, b, lambda _, x: x * c)

    eqn = equation("custom_linear_solve", fn, 4.0, 0.25, 8.0)
    assert jaxprs.interpret(*compat.solver_of(eqn, [4.0, 0.25, 8.0])) == [2]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="It has no such equation.")
def test_expansion_of():
    eqn = equation(compat.HIGH_LEVEL, jnp.searchsorted, X, np.float32(1.5))
    assert jaxprs.interpret(compat.expansion_of(eqn), [X, np.float32(1.5)]) == [2]


@pytest.mark.parametrize("ordered", [False, True])
def test_is_ordered_and_run_callback(ordered, capsys):
    for name, fn in {
        "io_callback": lambda x: io_callback(print, None, x, ordered=ordered),
        "debug_callback": lambda x: jax.debug.callback(print, x, ordered=ordered),
        "debug_print": lambda x: jax.debug.print("{}", x, ordered=ordered),
    }.items():
        eqn = equation(name, fn, 7)
        assert compat.is_ordered(eqn) == ordered
        assert not compat.run_callback(eqn, [np.int32(7)])
        assert capsys.readouterr().out == "7\n"


def test_is_threefry():
    assert compat.is_threefry(jax.random.key(0, impl="threefry2x32").dtype)
    assert not compat.is_threefry(jax.random.key(0, impl="rbg").dtype)


def test_tree_modules_and_need_true_equality():
    functions = jax.tree.map, jax.tree_util.tree_map
    assert {fn.__globals__["__name__"] for fn in functions} == compat.TREE_MODULES
    files = pathlib.Path(jax.__file__).parent.rglob("*.py")
    source = "".join(path.read_text("utf-8") for path in files)
    assert [n for n in compat.NEED_TRUE_EQUALITY if f"def {n}(" not in source] == []


def test_convert():
    aval = jax.typeof(compat.convert(X, np.int32, weak_type=True))
    assert (aval.dtype, aval.weak_type) == (np.int32, True)


def test_define_primitive_and_is_for_export():
    exported = []

    def lower(context, x):
        exported.append(
            (compat.is_for_export(context), compat.is_for_this_cpu(context))
        )
        return compat.lower_fun(lambda x: x + x, multiple_results=False)(context, x)

    double = compat.define_primitive(
        "double",
        lambda x: x,
        impl=lambda x: x + x,
        lowering=lower,
        jvp=lambda xs, ts: (double.bind(*xs), double.bind(*ts)),
        transpose=lambda ct, x: [ct + ct if compat.is_undefined_primal(x) else None],
        batch=lambda xs, axes: (double.bind(*xs), *axes),
    )
    assert isinstance(double, core.Primitive) and double.bind(np.float32(2)) == 4
    fn = jax.jit(jax.vmap(jax.value_and_grad(double.bind)))
    np.testing.assert_array_equal(fn(X), [2 * X, [2, 2, 2]])
    export.export(fn)(X)
    on_cpu = jax.default_backend() == "cpu"
    assert (exported[0], exported[-1]) == ((False, on_cpu), (True, False))


def test_convert_hlo():
    lowered = jax.jit(jnp.negative).lower(X).compiler_ir("hlo")
    module = lowered.as_serialized_hlo_module_proto()
    subprocess.run([sys.executable, "-c", compat.CONVERT_HLO], input=module, check=True)


def test_xla_takes_every_option():
    devices = meshes.choose(None, None)
    if not (devices.options.on_cpu and compat.is_tested()):
        pytest.skip("The options are for a CPU and a tested JAX.")
    traced = jax.jit(jnp.dot).trace(X, X)
    options = xla_options.compiler_options(traced.jaxpr, devices)
    assert "xla_cpu_experimental_ynn_fusion_type" in options
    assert "xla_cpu_multi_thread_eigen" in options
    assert traced.lower().compile(options)(X, X) == 5


def test_without_consts():
    jaxpr = compat.without_consts(jax.make_jaxpr(lambda x: X * x)(X).jaxpr)
    assert not jaxpr.constvars and len(jaxpr.invars) == 2


def test_file_of():
    assert compat.file_of(jax.make_jaxpr(lambda x: x)(X)) == __file__


def test_has_users_rule():
    own = jax.custom_vjp(lambda x: x)
    own.defvjp(lambda x: (x, None), lambda _, g: (g,))
    assert compat.has_users_rule(equation("custom_vjp_call", own, X))
    assert not compat.has_users_rule(equation("custom_jvp_call", jax.nn.relu, X))


def test_key_data():
    assert compat.key_data(jax.random.key(3)).tolist() == [0, 3]


class TestOnANewerJax:
    @pytest.fixture(autouse=True)
    def newer(self, monkeypatch, compiled):
        monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))

    def mapped(self, fn):
        return fl.federated_computation(
            lambda x: fl.federated_sum(fl.federated_map(tff_xla.computation(fn), x)),
            fl.FederatedType(np.int32, fl.CLIENTS),
        )

    def test_a_call_works_and_explain_shows_that_tuning_is_off(self):
        computation = self.mapped(lambda x: x * x)
        assert computation([2, 3]) == 13
        shown = " ".join(repr(tff_xla.explain(computation)).split())
        on_cpu = meshes.choose(None, None).options.on_cpu
        assert (f"newer than the tested {compat.TESTED}" in shown) == on_cpu

    def test_a_missing_name_is_explained(self, monkeypatch):
        jitted = jax.jit(jnp.negative)
        monkeypatch.delattr("jax._src.pjit._cpp_pjit")
        with pytest.raises(NotImplementedError, match=r"jit_like.*jax<0.13"):
            compat.jit_like(jitted, jnp.square)

    def test_any_error_of_a_call_names_the_tested_releases(self, monkeypatch):
        computation = self.mapped(lambda x: x * x)
        monkeypatch.delattr(jax, "shard_map")
        with pytest.raises(AttributeError, match=f"tested with JAX {compat.TESTED}"):
            computation([2, 3])


def test_lower_on_cpu():
    primitive = compat.define_primitive("doubled", lambda x, *, other: x)
    usual = compat.lower_fun(lambda x, *, other: 2 * x, multiple_results=False)
    compat.mlir.register_lowering(primitive, usual, platform="cpu")
    compat.lower_on_cpu(primitive, lambda x, *, other: jnp.negative if other else None)
    with jax.default_device(jax.devices("cpu")[0]):
        got = jax.jit(lambda x: [primitive.bind(x, other=b) for b in (False, True)])(X)
    np.testing.assert_array_equal(got, [2 * X, -X])
