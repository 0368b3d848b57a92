"""What the corpus does not record: our own intrinsic, checks, stages and fallbacks."""

import doctest
import warnings

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests import programs, ways
from tests.programs import ROWS, WEIGHTS, at_clients
from tff_xla._src.compiler import planning as compiler
from tff_xla._src.compiler.planning import intrinsics, stages

FLOATS, INTEGERS = at_clients(np.float32), at_clients(np.int32)


def intrinsic(uri, argument, result):
    signature = fl.FunctionType(fl.to_value(argument, None).type_signature, result)
    return fl.Value(fl.framework.Intrinsic(uri, signature))(argument)


def test_the_recipe_for_a_new_intrinsic_works(every_way):
    try:
        failed, attempted = doctest.testmod(intrinsics)
    finally:
        intrinsics.registry.RULES.pop("federated_range", None)
    assert attempted and not failed


@pytest.mark.parametrize("count", [0, 1, 11])
def test_stack_keeps_the_clients_order(every_way, count):
    type_spec = fl.SequenceType(np.int32)
    describe = tff_xla.computation(
        lambda s: {"n": s.length, "v": jnp.ones(2)}, type_spec
    )

    @fl.federated_computation(at_clients(type_spec))
    def report(data):
        return tff_xla.federated_stack(fl.federated_map(describe, data))

    lengths = [7 * i % 5 for i in range(count)]
    got = report([[0] * n for n in lengths])
    programs.assert_close(got, {"n": np.array(lengths), "v": np.ones((count, 2))})


@pytest.mark.slow
def test_median(every_way):
    @fl.federated_computation(FLOATS)
    def median(x):
        local_comp = tff_xla.computation(lambda x: jnp.median(x))
        return fl.federated_map(local_comp, tff_xla.federated_stack(x))

    assert median([5, 1, 100]) == 5 and median([5, 1, 100, 2]) == 3.5


def test_cohorts_of_similar_sizes_share_a_stacks_program(compiled):
    def summary(rows, xp=jnp):
        distances = xp.sort(((rows[:, None] - rows) ** 2).sum(-1))
        best = distances[:, : rows.shape[0] // 2].sum(1).argmin()
        return rows[best], xp.median(rows, 0), rows.mean(0), xp.argsort(rows[:, 0])

    def check(fn, counts):
        def run(x):
            return fl.federated_map(local_comp, tff_xla.federated_stack(x))

        local_comp = tff_xla.computation(lambda rows: fn(rows, jnp))
        run = fl.federated_computation(run, at_clients(fl.TensorType(np.float32, [2])))
        with ways.counting_compilations() as compilations:
            for count in counts:
                rows = np.random.default_rng(count).random((count, 2), np.float32)
                programs.assert_close(run(list(rows)), fn(rows, np))
        return len(compilations)

    assert check(summary, [48, 33, 41, 36]) == 1
    assert check(lambda x, xp: x.sum() / len(x), [40, 33, 36, 41]) == 2
    with pytest.warns(RuntimeWarning, match="Each size of cohort is compiled anew"):
        assert check(lambda x, xp: xp.fft.fft(x[:, 0]).real, [12, 11, 10, 9]) == 4


def test_the_spare_rows_of_large_values_do_not_show(compiled):
    wide = tff_xla.computation(lambda x: (jnp.full(2**18, x), jnp.full(2**18, -x)))

    @fl.federated_computation(FLOATS)
    def run(x):
        a, b = fl.federated_map(wide, x)
        total = tff_xla.computation(lambda rows: jnp.sort(rows, 0).sum(0))
        return fl.federated_map(total, tff_xla.federated_stack(a)), b

    for values in [np.nan] * 7, [1.0, 4.0, 2.0]:
        total, kept = run(values)
    assert (total == 7).all() and (np.array(kept).T == [-1, -4, -2]).all()


def test_stacking_members_of_different_shapes(compiled):
    fn = fl.federated_computation(tff_xla.federated_stack, at_clients(ROWS))
    assert fn([[1, 2], [3, 4]]).sum() == 10
    with warnings.catch_warnings(), pytest.raises(ValueError, match="client 1 has"):
        warnings.simplefilter("ignore", tff_xla.FallbackWarning)
        fn([[1, 2], [3]])


def test_secure_sums_name_the_first_client_out_of_range(every_way):
    total = fl.federated_computation(lambda x: fl.federated_secure_sum(x, 5), INTEGERS)
    bits = fl.federated_computation(
        lambda x: fl.federated_secure_sum_bitwidth(x, 2), INTEGERS
    )
    assert total([5, 5, 0]) == 10 and bits([3, 3]) == 6
    with pytest.raises(ValueError, match=r"client 9: .*max_input"):
        total([1] * 9 + [6, 1, 7])
    with pytest.raises(ValueError, match=r"client 0: .*bitwidth"):
        bits([4])


def test_a_modular_sum_does_not_wrap(every_way):
    @fl.federated_computation(INTEGERS)
    def total(x):
        result = programs.at_server(np.int32)
        return intrinsic("federated_secure_modular_sum", (x, 2**31 - 1), result)

    assert total([2**31 - 2] * 5) == 5 * (2**31 - 2) % (2**31 - 1)


def test_generic_arithmetic(every_way):
    pair = fl.StructType([np.int32, np.int32])

    @fl.federated_computation(pair, pair)
    def arithmetic(x, y):
        return (
            intrinsic("generic_multiply", (x, y), pair),
            intrinsic("generic_divide", (x, y), fl.StructType([np.float64] * 2)),
            fl.Value(fl.framework.Intrinsic("generic_zero", pair)),
        )

    assert arithmetic((1, 6), (3, 4)) == ((3, 24), (1 / 3, 1.5), (0, 0))


def test_select_with_as_many_keys_as_each_client_likes(every_way):
    table = fl.TensorType(np.float32, [4])
    pick = tff_xla.computation(lambda table, key: table[key], table, np.int32)
    double = tff_xla.computation(lambda x: 2 * x)

    @fl.federated_computation(
        at_clients(fl.TensorType(np.int32, [3])), programs.at_server(table)
    )
    def select(keys, table):
        rows = fl.federated_select(keys, fl.federated_value(3, fl.SERVER), table, pick)
        return rows, fl.federated_map(double, fl.sequence_sum(rows))

    rows, totals = select([[0, 3, 3], [2, 1, 0]], [10, 20, 30, 40])
    assert rows == [[10, 40, 40], [30, 20, 10]] and totals == [180, 120]


@pytest.mark.parametrize("dtype", [np.dtype(jnp.bfloat16), np.float16])
def test_16_bit_floats_accumulate_in_float32(compiled, dtype):
    @fl.federated_computation(at_clients(dtype))
    def total(x):
        return fl.federated_sum(x)

    got = total(np.ones(8192, dtype))
    assert got == 8192 and got.dtype == dtype


def test_aggregate_keeps_the_order(every_way):
    pair = fl.StructWithPythonType([np.int64, np.int64], tuple)
    append = tff_xla.computation(
        lambda a, x: (a[0] * 10 + x, a[1] * 10), pair, np.int32
    )
    merge = tff_xla.computation(
        lambda a, b: (a[0] * b[1] + b[0], a[1] * b[1]), pair, pair
    )
    report = tff_xla.computation(lambda a: a[0], pair)

    @fl.federated_computation(INTEGERS)
    def digits(x):
        zero = (np.int64(0), np.int64(1))
        return fl.federated_aggregate(x, zero, append, merge, report)

    for number in ("31415926535", "27", ""):
        assert digits(list(map(int, number))) == int(number or 0)


def test_independent_aggregations_share_a_pass():
    square = tff_xla.computation(lambda x, mean: (x - mean) ** 2)

    @fl.federated_computation(FLOATS)
    def moments(x):
        mean = fl.federated_mean(x)
        spread = fl.federated_map(square, (x, fl.federated_broadcast(mean)))
        return fl.federated_mean(spread), fl.federated_max(x), fl.federated_min(x)

    found = stages.into_stages(compiler.make_plan(moments.to_proto()))
    assert [len(stage.aggregations) for stage in found] == [3, 1, 0]


def test_only_what_must_runs_stepwise_with_one_warning(compiled):
    fed_avg, type_spec = programs.make_fed_avg(), fl.SequenceType(programs.BATCH)
    append = tff_xla.computation(lambda a, x: jnp.append(a, x), ROWS, np.float32)
    merge = tff_xla.computation(lambda a, b: jnp.append(a, b), ROWS, ROWS)
    same = tff_xla.computation(lambda a: a, ROWS)
    traces = []

    @tff_xla.computation(type_spec)
    def count(batches):
        traces.append(batches)
        return batches.length.astype(np.float32)

    @fl.federated_computation(*fed_avg.type_signature.parameter)
    def both(model, data):
        counts, zero = fl.federated_map(count, data), np.zeros(0, np.float32)
        return fed_avg(model, data), fl.federated_aggregate(
            counts, zero, append, merge, same
        )

    clients = programs.make_clients([5, 9, 1])
    with pytest.warns(tff_xla.FallbackWarning, match="aggregate.*grows") as caught:
        both(WEIGHTS, clients)
        traces.clear()
        model, counts = both(WEIGHTS, clients)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert not traces
    assert counts.tolist() == [2, 3, 1]
    programs.assert_close(model, programs.numpy_fed_avg(WEIGHTS, clients))


def test_disable_jit_shows_real_values():
    seen = []
    peek = programs.on_each(lambda x: seen.append(x) or x, ROWS)
    seen.clear()
    with ways.stepwise():
        peek([[1, 2], [3]])
    traced, *real = seen  # The trace shows that the function has not changed.
    assert isinstance(traced, jax.core.Tracer)
    assert [x.tolist() for x in real] == [[1, 2], [3]]


def test_bad_contexts_are_refused():
    create = tff_xla.create_sync_local_xla_execution_context
    with pytest.raises(ValueError, match="axis named 'clients'"):
        create(mesh=jax.make_mesh((1,), ("x",)))
    with pytest.raises(ValueError, match="default_num_clients"):
        create(-1)
    for size in (0, 2.5):
        with pytest.raises(ValueError, match="chunk_size"):
            create(chunk_size=size)


WEIGHTS_OF_ALL = np.arange(1, 101, dtype=np.float32)


def five_rows(rows):
    a, b, c, d, e = rows
    return a - b + c * d - e


def ten_rows(rows):
    assert len(rows) == 10
    return rows[::3]


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda rows: np.eye(5, dtype="f")[::-1] @ rows, (5,)),
        (lambda rows: np.eye(5, dtype="f")[::-1] @ rows, (5, 3)),
        (lambda rows: jnp.average(rows, 0, WEIGHTS_OF_ALL), (100, 2)),
        (lambda rows: rows.reshape(-1, 5).mean(1), (15,)),
        (lambda rows: jnp.append(rows * np.arange(7, dtype="f"), rows), (7,)),
        (lambda rows: jnp.diff(rows) @ np.ones(6, "f"), (7,)),
        (five_rows, (5,)),
        (ten_rows, (10,)),
    ],
)
def test_a_stack_has_the_size_of_the_real_cohort(fn, shape, compiled):
    member = fl.TensorType(np.float32, [None] * (len(shape) - 1))

    @fl.federated_computation(fl.FederatedType(member, fl.CLIENTS))
    def run(values):
        return fl.federated_map(
            tff_xla.computation(fn), tff_xla.federated_stack(values)
        )

    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    np.testing.assert_allclose(run(list(values)), fn(values), rtol=1e-6)
    with pytest.raises((TypeError, ValueError, AssertionError)):
        run(list(values[:4]))
