"""The lists of passes: their switches, their record, and the recipes for new ones."""

import textwrap

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tff_xla
from tests import programs, ways
from tff_xla._src import passes
from tff_xla._src.base import jaxprs
from tff_xla._src.passes import graph, pipeline, targets

RNG = np.random.default_rng(0)
WEIGHTS = RNG.integers(-2, 3, (64, 64)).astype(np.float32)
CLIENTS = [RNG.integers(-2, 3, (n, 64)).astype(np.float32) for n in (9, 16)]


def changed_by(without, monkeypatch):
    monkeypatch.setenv(targets.SWITCH, without)
    context = tff_xla.create_sync_local_xla_execution_context(mesh=ways.mesh(2))
    rows = fl.TensorType(np.float32, [None, 64])
    computation = programs.on_each(lambda x: (x @ WEIGHTS).max(1), rows)
    with fl.framework.get_context_stack().install(context):
        text = " ".join(str(tff_xla.explain(computation, CLIENTS)).split())
        for got, x in zip(computation(CLIENTS), CLIENTS, strict=True):
            np.testing.assert_array_equal(got, (x @ WEIGHTS).max(1))
    return [name for name in targets.NAMES if name in text]


def test_explain_names_the_passes_that_changed_a_program(monkeypatch):
    used = ["trimming", "product_kernels", "fused_loops"]
    assert changed_by("", monkeypatch) == used
    assert changed_by(" Trimming, fused_loops,", monkeypatch) == used[1:2]


def test_an_unknown_name_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"'bucket', but the passes are .*buckets"):
        changed_by("bucket", monkeypatch)


def test_a_name_stands_once_in_a_list_and_each_can_be_switched():
    lists = [x for x in vars(targets).values() if isinstance(x, tuple)]
    lists.remove(targets.NAMES)
    assert len(lists) == 5
    for each in lists:
        names = [p.name for p in each]
        assert len(set(names)) == len(names) and set(names) <= set(targets.NAMES)


def applied(module, start, name, fn, *args):
    """Runs the example in a docstring; returns the primitives that its pass leaves."""
    text = module.__doc__
    text = text[text.rindex("\n", 0, text.index(start)) :]
    code = text[: text.index("\n\n", text.index(f"{name} = "))]
    names = vars(graph) | vars(pipeline) | {"lax": lax}
    exec(textwrap.dedent(code), names)
    one = pipeline.Pipeline([names[name]])
    traced, consts = jaxprs.trace(fn, *args)
    after = jax.jit(lambda *a: one.evaluate(traced.jaxpr, a, consts)[0]).trace(*args)
    np.testing.assert_array_equal(after.lower().compile()(*args), fn(*args))
    assert one.changed == {names[name].name}
    return {eqn.primitive.name for eqn in jaxprs.walk(after.jaxpr)}


def test_the_example_of_a_rewrite():
    left = applied(passes, "def _cum", "SHORT_CUMSUMS", jnp.cumsum, WEIGHTS[0, :5])
    assert "cumsum" not in left


def test_the_example_of_a_graph_pass_inside_a_loop():
    def fn(x):
        return lax.fori_loop(0, 3, lambda _, y: lax.neg(-y) + x, x)

    assert "neg" not in applied(graph, "def _direct", "NEGATIONS", fn, WEIGHTS[0])
