import io
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest

from tff_xla._src.worker import wire

ARRAYS = [
    np.array(2**63 + 1, np.uint64),
    np.array([True, False]),
    np.arange(6, dtype=np.float16).reshape(2, 3).T,
    np.array([1.5], jnp.bfloat16),
    np.zeros([0, 3], np.complex64),
    np.array([[b"a\0", b""]], object),
    np.array(b"\xff", object),
    np.zeros([0], object),
]


def written(message):
    stream = io.BytesIO()
    wire.send(stream, message)
    return stream.getvalue()


def test_arrays_come_back_as_they_went():
    message = wire.receive(io.BytesIO(written({"kind": None, "atoms": ARRAYS})))
    assert message["kind"] is None
    for got, want in zip(message["atoms"], ARRAYS, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_message_that_is_cut_short_raises():
    whole = written({"atoms": ARRAYS[:2]})
    for end in range(len(whole)):
        with pytest.raises(EOFError):
            wire.receive(io.BytesIO(whole[:end]))


def framed(text, rest=b""):
    return len(text).to_bytes(8, "little") + text + rest


def with_array(description, rest=b""):
    return framed(b'{"kind": "call", "x": {"$array": %s}}' % description, rest)


@pytest.mark.parametrize(
    "data",
    [
        b"Hello from a stray print",
        framed(b"{"),
        framed(b"[]"),
        framed(b"[" * 100_000),
        with_array(b'["uint8", [4611686018427387904]]'),
        with_array(b'["uint8", [-1]]'),
        with_array(b'["O", [1]]', bytes(8)),
        with_array(b'["V8", [1]]', bytes(8)),
        with_array(b'["object", ["a", 4611686018427387904]]'),
        with_array(b'["object", [2]]', np.int64([-1, 2]).tobytes() + b"a"),
    ],
    ids=lambda data: repr(data[-30:]),
)
def test_what_is_no_message(data):
    with pytest.raises(wire.CorruptError):
        wire.receive(io.BytesIO(data))


def test_the_bridge_has_the_same_file():
    root = pathlib.Path(__file__).parents[2]
    theirs = root / "bridge/tff_xla_bridge/_src/wire.py"
    assert pathlib.Path(wire.__file__).read_text("utf-8") == theirs.read_text("utf-8")


def test_runs_keep_order_and_shapes():
    arrays = [np.full(size, i) for i, size in enumerate([2, 2, 1, 2])]
    runs = wire.to_runs(arrays)
    assert [run.shape for run in runs] == [(2, 2), (1, 1), (1, 2)]
    assert [x.tolist() for x in wire.from_runs(runs)] == [x.tolist() for x in arrays]
