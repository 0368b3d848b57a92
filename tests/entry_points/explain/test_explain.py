"""`tff_xla.explain`, against what a call then does."""

import warnings
from xml.etree import ElementTree

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, WEIGHTS, at_clients
from tff_xla._src.runtime.client_data import arguments

CLIENTS = programs.make_clients([9, 0, 4, 1, 14, 2])
fed_avg = programs.make_fed_avg()


@pytest.mark.parametrize(("devices", "chunk_size"), [(1, 3), (2, 1)])
def test_it_describes_the_program_that_the_call_then_uses(devices, chunk_size):
    with ways.compiled(devices, chunk_size):
        report = tff_xla.explain(fed_avg, WEIGHTS, data=CLIENTS)
        with ways.counting_compilations() as seen:
            fed_avg(WEIGHTS, CLIENTS)
    program = ways.create(devices, chunk_size).program(fed_avg)
    values, count = arguments.flatten_argument(
        (WEIGHTS, CLIENTS), program.signature.parameter
    )
    with jax.enable_x64(True):
        env = dict(zip(program.plan.inputs, values, strict=True))
        [compiled] = program.runner.prepare(env, count).program.programs
    text = str(report)
    assert (seen, report.passes, report.not_compiled) == ([], 1, [])
    assert "1 XLA program," in text and "6 clients" in text and "`train`" in text
    assert f"{chunk_size} at a time" in text
    assert ("all-reduce" in text) == ("all-reduce" in compiled.as_text())
    data = sum(x.nbytes for x in jax.tree.leaves(CLIENTS))
    assert report.memory > compiled.memory_analysis().temp_size_in_bytes + data / 2


def test_without_arguments_it_finds_the_passes_and_runs_nothing(compiled):
    ran = []

    @tff_xla.computation
    def away(x, mean):
        jax.debug.callback(ran.append, x)
        return x - mean

    @fl.federated_computation(at_clients(np.float32))
    def spread(x):
        mean = fl.federated_broadcast(fl.federated_mean(x))
        centred = fl.federated_map(away, (x, mean))
        return fl.federated_max(centred), tff_xla.federated_stack(centred)

    report = tff_xla.explain(spread)
    assert (report.passes, report.memory) == (2, None)
    assert tff_xla.explain(spread, [1.0, 2.0]).passes == 2
    jax.effects_barrier()
    assert not ran


def test_it_names_each_part_that_is_not_compiled(compiled):
    @tff_xla.computation(fl.SequenceType(np.float32))
    def collect(xs):
        return xs.reduce(jnp.zeros(0), jnp.append)

    @tff_xla.computation(ROWS)
    def total(x):
        return x.sum()

    @fl.federated_computation(at_clients(fl.SequenceType(np.float32)))
    def program(xs):
        return fl.federated_sum(fl.federated_map(total, fl.federated_map(collect, xs)))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reports = tff_xla.explain(program), tff_xla.explain(program, [[1.0], [2.0]])
        assert not caught
        assert program([[1.0], [2.0]]) == 3
    for report in reports:
        [line] = report.not_compiled
        name, cause = line.split(": ", 1)
        assert f"{name} is not compiled: {cause}" in str(caught[0].message)
        assert name == "`collect`" and report.passes == 1 and "`total`" in str(report)


def test_only_the_arguments_show_what_uneven_sizes_change(compiled):
    total = fl.federated_computation(tff_xla.federated_stack, at_clients(ROWS))
    assert not tff_xla.explain(total).not_compiled
    [line] = tff_xla.explain(total, [[1.0], [1.0, 2.0]]).not_compiled
    assert "differ in size" in line
    assert "no clients" in str(tff_xla.explain(total, []))
    with pytest.raises(TypeError, match="client 0"):
        tff_xla.explain(total, [1.0])


def test_the_picture_is_svg_in_which_names_stay_text():
    def increment(x):
        return x + 1

    increment.__name__ = '</text><script a="&">\x00'
    svg = tff_xla.explain(programs.on_each(increment, np.float32))._repr_svg_()
    elements = list(ElementTree.fromstring(svg))
    assert {e.tag.split("}")[1] for e in elements} == {"rect", "text"}
    assert any('`</text><script a="&"> ` gives' in (e.text or "") for e in elements)
