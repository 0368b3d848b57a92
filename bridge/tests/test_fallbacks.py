"""What the worker cannot run still runs, and says so once."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, at_clients, identity, on_clients, run

from tff_xla_bridge import FallbackWarning

IMAGE = tff.TensorType(np.uint8, [2, 2, 1])
IMAGES = [np.full([2, 2, 1], i, np.uint8) for i in (1, 2, 3)]
NUMBERS = tff.SequenceType(np.int64)


def through_png(image):
    return tf.cast(tf.reduce_max(tf.io.decode_png(tf.io.encode_png(image))), tf.int64)


def mapped(fn, member):
    local_comp = tff.tensorflow.computation(fn, member)
    return tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(local_comp, x)),
        at_clients(member),
    )


def warns_once(lenient, native, comp, argument, match):
    with pytest.warns(FallbackWarning, match=match) as caught:
        for _ in range(2):
            agree(lenient, native, comp, argument)
    [warning] = [w for w in caught if w.category is FallbackWarning]
    assert "tff_xla_bridge" not in warning.filename


def test_a_local_computation_runs_in_tensorflow(lenient, native, bridge):
    comp = mapped(through_png, IMAGE)
    warns_once(lenient, native, comp, IMAGES, "DecodePng, EncodePng")
    with pytest.raises(NotImplementedError, match="DecodePng, EncodePng"):
        run(bridge, comp, IMAGES)
    assert run(bridge, mapped(lambda x: x + 1, np.int32), [1, 2]) == 5


def test_such_a_fallback_has_variables_and_datasets(lenient, native):
    def total(numbers):
        seen = tf.Variable(np.int64(1))

        @tf.function
        def loop():
            for n in numbers:
                seen.assign_add(through_png(tf.fill([1, 1, 1], tf.cast(n, tf.uint8))))
            return seen.read_value()

        return loop()

    clients = [tf.data.Dataset.range(n) for n in (4, 0, 3, 5, 2, 6)]
    warns_once(lenient, native, mapped(total, NUMBERS), clients, "EncodePng")


def test_such_a_fallback_in_an_aggregation(lenient, native):
    add = tff.tensorflow.computation(lambda s, x: s + through_png(x), np.int64, IMAGE)
    merge = tff.tensorflow.computation(lambda a, b: a + b, np.int64, np.int64)
    report = tff.tensorflow.computation(lambda s: s, np.int64)
    comp = tff.federated_computation(
        lambda x: tff.federated_aggregate(x, np.int64(0), add, merge, report),
        at_clients(IMAGE),
    )
    warns_once(lenient, native, comp, IMAGES, "EncodePng")


def test_an_error_in_such_a_fallback(lenient):
    comp = mapped(lambda x: tf.size(tf.io.decode_png(x)), np.str_)
    with pytest.raises(tf.errors.InvalidArgumentError):
        run(lenient, comp, [b"not an image"])
    with pytest.warns(FallbackWarning):
        assert run(lenient, comp, [tf.io.encode_png(IMAGES[0])]) == 4


def test_a_local_computation_that_opens_data_is_no_fallback(bridge, native):
    names = ["ann", "bo"]
    clients = {name: (np.arange(len(name), dtype=np.int64),) for name in names}
    data = tff.simulation.datasets.TestClientData(clients).preprocess(
        lambda d: d.map(lambda x: x)
    )
    total = mapped(lambda numbers: numbers.reduce(np.int64(0), tf.add), NUMBERS)
    comp = tff.simulation.compose_dataset_computation_with_computation(
        data.dataset_computation, total
    )
    assert agree(bridge, native, comp, names) == 4


def test_an_infinite_result_runs_on_native(lenient, bridge):
    comp, endless = identity(NUMBERS), tf.data.Dataset.range(3).repeat()
    with pytest.warns(FallbackWarning, match="infinite"):
        start = run(lenient, comp, endless).take(5)
    assert list(start.as_numpy_iterator()) == [0, 1, 2, 0, 1]
    with pytest.raises(NotImplementedError, match="infinite"):
        run(bridge, comp, endless)


def test_steps_through_an_infinite_dataset_run_in_tensorflow(lenient, native, bridge):
    @tf.function
    def five_steps(numbers):
        iterator, total = iter(numbers), np.int64(0)
        for _ in tf.range(5):
            total += next(iterator)
        return total

    comp, clients = mapped(five_steps, NUMBERS), [tf.data.Dataset.range(3).repeat()]
    warns_once(lenient, native, comp, clients, "infinite")
    with pytest.raises(NotImplementedError, match="infinite"):
        run(bridge, comp, clients)


def test_passes_in_a_loop_run_in_tensorflow(lenient, native):
    @tf.function
    def epochs(numbers):
        total = np.int64(0)
        for _ in tf.range(3):
            total = numbers.reduce(total, lambda s, i: 2 * s + i)
        return total

    comp = mapped(epochs, NUMBERS)
    agree(lenient, native, comp, [tf.data.Dataset.range(6)])
    shuffled = [tf.data.Dataset.range(6).shuffle(6, seed=1)]
    warns_once(lenient, native, comp, shuffled, "more than once")


def test_a_seeded_draw_in_tensorflow_advances(lenient):
    draw = mapped(lambda x: tf.random.uniform([], seed=7) + float_of(x), IMAGE)
    with pytest.warns(FallbackWarning):
        assert len({float(run(lenient, draw, IMAGES[:1])) for _ in range(3)}) == 3


def float_of(image):
    return tf.cast(through_png(image), tf.float32)


def test_require_compiled_refuses_every_fallback(compiled):
    lengths = mapped(lambda x: tf.strings.length(x), np.str_)
    for comp, argument in (lengths, ["ab"]), (mapped(through_png, IMAGE), IMAGES):
        for _ in range(2):
            with pytest.raises(NotImplementedError, match="require_compiled=True"):
                run(compiled, comp, argument)


def test_a_computation_without_an_argument(lenient, native, bridge, compiled):
    start = tff.tensorflow.computation(lambda: tf.random.stateless_uniform([3], [1, 2]))
    comp = tff.federated_computation(lambda: tff.federated_eval(start, tff.SERVER))
    for context in lenient, bridge, compiled:
        agree(context, native, comp)
    unknown = tff.tensorflow.computation(lambda: through_png(IMAGES[1]))
    assert run(lenient, unknown) == 2
    with pytest.raises(NotImplementedError, match="DecodePng"):
        run(bridge, unknown)


def test_a_result_that_depends_on_the_data_alone_is_kept(lenient, monkeypatch):
    def letters(words):
        return words.reduce(b"", lambda s, word: tf.strings.join([s, word]))

    def data(*words):
        return [tf.data.Dataset.from_tensor_slices(list(words))]

    runs, honest = [], tf.compat.v1.Session.run
    monkeypatch.setattr(
        tf.compat.v1.Session, "run", lambda *a: (runs.append(1), honest(*a))[1]
    )
    comp = on_clients(letters, tff.SequenceType(np.str_))
    with pytest.warns(FallbackWarning):
        assert run(lenient, comp, data("a", "b")) == [b"ab"]
    before = len(runs)
    assert run(lenient, comp, data("a", "b")) == [b"ab"]
    assert len(runs) == before
    assert run(lenient, comp, data("a", "c")) == [b"ac"]
    shuffled = [data(*"abcdefgh")[0].shuffle(8)]
    assert len({run(lenient, comp, shuffled)[0] for _ in range(4)}) > 1


def test_a_failed_check_on_strings_is_a_value_error(lenient):
    def checked(text):
        check = tf.debugging.assert_equal(text, "yes", message="no way")
        with tf.control_dependencies([check]):
            return tf.strings.length(text)

    with pytest.raises(ValueError, match=r"(?s)client 1.*no way"):
        run(lenient, mapped(checked, np.str_), ["yes", "no"])


def test_the_workers_warning_shows_even_when_strict(bridge, native):
    comp = mapped(lambda x: tf.strings.length(x), np.str_)
    warns_once(bridge, native, comp, ["ab", "c"], "is not compiled")


def test_the_workers_error_shows(bridge):
    def checked(x):
        with tf.control_dependencies(
            [tf.debugging.assert_positive(x, message="no way")]
        ):
            return tf.identity(x)

    comp = mapped(checked, np.int32)
    with pytest.raises(ValueError, match=r"(?s)client 1.*no way"):
        run(bridge, comp, [1, -1])
    assert run(bridge, comp, [1, 2]) == 3


def test_strict_allows_an_infinite_dataset_that_the_computation_makes(bridge, native):
    forever = tff.tensorflow.computation(lambda d: d.repeat(), NUMBERS)
    first = mapped(tf.function(lambda numbers: next(iter(numbers))), NUMBERS)
    comp = tff.federated_computation(
        lambda x: first(tff.federated_map(forever, x)), at_clients(NUMBERS)
    )
    warns_once(bridge, native, comp, [tf.data.Dataset.range(2, 5)], "infinite")


def test_a_session_is_used_again_with_other_tables(lenient, monkeypatch):
    def position(words):
        pairs = tf.lookup.KeyValueTensorInitializer(words, tf.range(tf.size(words)))
        return tf.lookup.StaticHashTable(pairs, -1)[tf.constant("b")]

    sessions, start = [], tf.compat.v1.Session.__init__
    monkeypatch.setattr(
        tf.compat.v1.Session,
        "__init__",
        lambda *a, **k: sessions.append(start(*a, **k)),
    )
    comp = on_clients(position, tff.TensorType(np.str_, [None]))
    with pytest.warns(FallbackWarning):
        found = [run(lenient, comp, [x])[0] for x in (["b"], ["a", "b"], ["c"])]
    assert (found, len(sessions)) == ([0, 1, -1], 1)


def test_without_clients_the_second_call_compiles(lenient, monkeypatch):
    runs, honest = [], tf.compat.v1.Session.run
    monkeypatch.setattr(
        tf.compat.v1.Session, "run", lambda *a: (runs.append(1), honest(*a))[1]
    )

    def draw(x):
        return x + tf.random.uniform([], 0, 2**20, tf.int32, seed=7)

    comp = tff.tensorflow.computation(draw, np.int32)
    got = [run(lenient, comp, 1) for _ in range(3)]
    assert len(runs) == 1
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tensor = draw(1)
        assert got == [session.run(tensor) for _ in range(3)]
