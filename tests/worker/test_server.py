"""The worker, with a script in the place of the bridge."""

import io
import os
import subprocess
import sys

import federated_language as fl
import numpy as np
import pytest

from tff_xla._src.frontends import local_computation, protos
from tff_xla._src.worker import server, wire

NUMBERS = fl.SequenceType(fl.TensorType(np.int32, None))
TABLE = {"length": 5, "columns": [[np.arange(10, 15, dtype=np.int32)]]}


def converse(*messages):
    requests, replies = io.BytesIO(), io.BytesIO()
    for message in messages:
        wire.send(requests, message)
    requests.seek(0)
    server.serve(requests, replies)
    replies.seek(0)
    assert replies.readline() == wire.GREETING
    return [wire.receive(replies) for _ in messages]


def call(comp, values, count=0, **fields):
    proto = comp and np.frombuffer(comp.to_proto().SerializeToString(), np.uint8)
    blank = {
        "kind": "call",
        "computation": "key",
        "build": "key",
        "forget": [],
        "demand": None,
        "store": {},
        "drop": [],
    }
    return blank | {"proto": proto, "atoms": values, "count": count, **fields}


def stored(batch=None, picks=None):
    return {"table": "rows", "batch": batch, "picks": picks}


@pytest.mark.parametrize(
    ("sequence", "elements"),
    [
        (stored(), [10, 11, 12, 13, 14]),
        (stored(batch=[2, False]), [[10, 11], [12, 13], [14]]),
        (stored(batch=[2, True]), [[10, 11], [12, 13]]),
        (stored(picks=[np.array([[4, 0]]), np.array([[0]])]), [[14, 10], [10]]),
    ],
)
def test_a_table_serves_until_it_is_dropped(sequence, elements):
    echo = fl.federated_computation(lambda x: x, NUMBERS)
    *results, error = converse(
        call(echo, [sequence], store={"rows": TABLE}),
        call(None, [sequence], drop=["rows"]),
        call(None, [sequence]),
    )
    for result in results:
        [runs] = result["atoms"][0]["columns"]
        assert [x.tolist() for x in wire.from_runs(runs)] == elements
    assert error["types"][0] == "KeyError"


@pytest.mark.parametrize(
    ("type_spec", "value", "text"),
    [
        (np.int32, np.array(0.5), "float64 for a int32"),
        (NUMBERS, stored(batch=[-1, False]), "batches of -1"),
        (NUMBERS, stored([1, False]) | {"table": TABLE | {"length": 2**40}}, "length"),
        (
            fl.FederatedType(np.int32, fl.CLIENTS),
            {"clients": [np.int32([1, 2])]},
            "2 clients, not 3",
        ),
    ],
)
def test_a_message_that_contradicts_itself_is_refused(type_spec, value, text):
    echo = fl.federated_computation(lambda x: x, type_spec)
    [error] = converse(call(echo, [value], 3, store={"rows": TABLE}))
    assert error["types"][0] == "ValueError"
    assert text in error["text"]


def test_the_process_ends_with_one_line_at_a_broken_frame():
    (requests, ours), (theirs, replies) = os.pipe(), os.pipe()
    os.write(ours, b"Hello from a stray print")
    ended = subprocess.run(
        [sys.executable, "-m", "tff_xla._src.worker", str(requests), str(replies)],
        pass_fds=(requests, replies),
        capture_output=True,
        text=True,
    )
    for descriptor in (requests, ours, theirs, replies):
        os.close(descriptor)
    assert ended.returncode == 1
    assert "A message is corrupt" in ended.stderr and "Traceback" not in ended.stderr


@pytest.fixture
def late_failure(monkeypatch):
    """A sum over a local computation that is refused only once it runs."""

    def fail(_):
        raise NotImplementedError("no rule for this mode")

    signature = fl.FunctionType(np.int32, np.int32)
    local_comp = local_computation.LocalComputation("fickle", signature, fail)
    monkeypatch.setattr(protos, "from_proto", lambda _: local_comp)
    proto = fl.federated_computation(lambda x: x, np.int32).to_proto()
    proto = type(proto)(type=proto.type, tensorflow={"initialize_op": "none"})
    graph = fl.framework.ConcreteComputation.from_proto(proto)
    return fl.federated_computation(
        lambda x: fl.federated_sum(fl.federated_map(graph, x)),
        fl.FederatedType(np.int32, fl.CLIENTS),
    )


def test_a_local_computation_that_fails_late_goes_to_the_bridge(late_failure):
    given, made = ([{"clients": [np.array(x, np.int32)]}] for x in ([1, 2], [30, 40]))
    answer = {"kind": "result", "atoms": made, "store": {}, "drop": []}
    _, abandoned, request, result, later, _ = converse(
        call(late_failure, given, 2),
        {"kind": "abandon"},
        call(None, given, 2),
        answer,
        call(None, given, 2),
        answer,
    )
    assert abandoned["kind"] == "error"
    assert "no rule for this mode" in result["fallbacks"][0]["cause"]
    assert request["atoms"][0]["clients"][0].tolist() == [1, 2]
    assert (result["atoms"], result["warnings"]) == ([70], [])
    assert "proto" in request and "proto" not in later
