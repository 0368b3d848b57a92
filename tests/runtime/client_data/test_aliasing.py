"""A call and its arguments cannot change each other."""

import asyncio

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, at_clients
from tff_xla._src.values.sequences import columns

double = tff_xla.computation(lambda x: 2 * x, ROWS)


@fl.federated_computation(ROWS, at_clients(ROWS))
def echo(x, each):
    return x, each, double(x), fl.federated_map(double, each)


def maxima(result):
    return [np.max(value) for value in result]


def test_an_array_behind_a_jax_array(every_way):
    buffer = columns.aligned_empty([2, 2**15], np.float32)  # A CPU device shares it.
    buffer[:] = 1
    got = echo(jax.device_put(buffer[0]), jax.device_put(buffer))
    population = tff_xla.Population([jax.device_put(buffer[0])])
    buffer[:] = 7
    assert maxima(got) == maxima(echo([1], population)) == [1, 1, 2, 2]


def test_changing_an_argument_afterwards_changes_nothing(compiled):
    x = np.ones(2**15, np.float32)
    population = tff_xla.Population([x])
    got = echo(x, [x])
    x[:] = 7
    assert maxima(got) == maxima(echo(np.ones(2**15), population)) == [1, 1, 2, 2]


def test_arguments_and_results_can_be_donated_apart(compiled):
    x = double([1.0])
    first, second = echo(x, [x]), echo(x, [x])
    first[0].delete()
    assert x == 2
    x.delete()
    assert maxima(second) == [2, 2, 4, 4]


def test_arguments_are_left_as_they_were(every_way):
    x, stack = np.ones(3, np.float32), jnp.ones((2, 3))
    clients = [x, [1, 2]]
    echo(x, clients), echo(stack[0], stack)
    assert x.flags.writeable and x.tolist() == stack[1].tolist() == [1, 1, 1]
    assert clients[0] is x and clients[1] == [1, 2]


def test_64_bit_results_are_the_callers_to_change(compiled):
    x = np.ones(2, np.int64)
    result = programs.on_each(lambda x: x, tff_xla.type_of(x))([x])
    result[0][:] = 7
    assert result[0].tolist() == x.tolist() == [1, 1]


def test_a_population_copies_arrays_inside_arrays(compiled):
    cells = np.array([np.ones(2), np.ones(1)], object)
    frame = pd.DataFrame({"x": cells})
    population, rows = tff_xla.Population([cells]), tff_xla.Population([frame])
    cells[0][:] = 7
    for data, element in [(population, ROWS), (rows, {"x": ROWS})]:
        same = fl.federated_computation(
            lambda x: x, at_clients(fl.SequenceType(element))
        )
        assert maxima(jax.tree.leaves(same(data)[0])) == [1, 1]


def test_an_async_call_takes_its_arrays_at_once():
    context = tff_xla.create_async_local_xla_execution_context(mesh=ways.mesh(2))

    async def main():
        buffer, calls = np.zeros(2, np.float32), []
        for value in (1, 2):
            buffer[:] = value
            with fl.framework.get_context_stack().install(context):
                calls.append(echo(buffer, [buffer]))
        return await asyncio.gather(*calls)

    assert list(map(maxima, asyncio.run(main()))) == [[1, 1, 2, 2], [2, 2, 4, 4]]
