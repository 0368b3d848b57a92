"""Each target makes one input from the corpus, and tries it.

It returns whether the input was accepted. Whatever it raises is a finding.
"""

import contextlib
import functools
import gzip
import io
import json
import pathlib
import tempfile
import traceback

import federated_language as fl
import jax
import numpy as np
from federated_language.proto import computation_pb2

import tff_xla
from tests.fuzzing import mutations
from tff_xla._src.base import errors
from tff_xla._src.compiler import planning as compiler
from tff_xla._src.frontends import protos
from tff_xla._src.frontends.tensorflow.graph import schema
from tff_xla._src.values import sequences, structures
from tff_xla._src.worker import server, wire

CASES = pathlib.Path(__file__).parents[1] / "conformance" / "cases"
_LARGEST = 20_000  # Larger programs take longer, and have no other kinds of field.
_REFUSALS = (ValueError, NotImplementedError, errors.NotCompilableError)
_parse = computation_pb2.Computation.FromString


@functools.cache
def _corpus(hlo):
    paths = sorted(CASES.glob("*/*/computation.pb.gz"))
    chosen = [path for path in paths if ("xla_leaves" in path.parts) == hlo]
    files = [gzip.decompress(path.read_bytes()) for path in chosen]
    return [data for data in files if hlo or len(data) <= _LARGEST]


@functools.cache
def _local_computations(kind):
    found = {
        message.SerializeToString(): None
        for data in _corpus(kind == "xla")
        for message in mutations.messages(_parse(data))
        if isinstance(message, computation_pb2.Computation) and message.HasField(kind)
    }
    return list(found)


def load(rng):
    """A file is refused by name, or is a computation that can be planned."""
    data = rng.choice(_corpus(False))
    if (way := rng.random()) < 0.5:
        mutations.of_proto(rng, proto := _parse(data))
        data = proto.SerializeToString()
    else:
        data = mutations.of_bytes(
            rng, gzip.compress(data, mtime=0) if way < 0.6 else data
        )
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "mutant")).write_bytes(data)
        try:
            computation = tff_xla.load(path)
        except ValueError as error:
            assert str(path) in str(error)
            if isinstance(error.__cause__, AttributeError | LookupError):
                raise error.__cause__ from None  # Its text tells a user nothing.
            return False
    with contextlib.suppress(NotImplementedError):
        compiler.make_plan(computation.to_proto())
    return True


def graph(rng):
    """A TensorFlow graph runs, is refused, or fails with the name of a node."""
    proto = _parse(rng.choice(_local_computations("tensorflow")))
    packed = proto.tensorflow.graph_def
    if (way := rng.random()) < 0.7:
        mutations.of_proto(rng, parsed := schema.parse_graph(packed.value))
        packed.value = parsed.SerializeToString()
    elif way < 0.9:
        packed.value = mutations.of_bytes(rng, packed.value)
    else:
        mutations.of_proto(rng, proto.tensorflow)
    return _try(proto, _traced_or_run)


def hlo(rng):
    """An HLO module is refused, or compiles."""
    proto = _parse(rng.choice(_local_computations("xla")))
    if rng.random() < 0.7:
        module = proto.xla.hlo_module
        module.value = mutations.of_bytes(rng, module.value)
    else:
        mutations.of_proto(rng, proto.xla)
    return _try(proto, _compiled)


def unchanged_hlo():
    """Tries a module as it is, since nearly every mutant of one is refused."""
    return _try(_parse(_local_computations("xla")[0]), _compiled)


def _try(proto, run):
    try:
        local_comp = protos.from_proto(proto)
        if local_comp.unsupported:
            return False
        with jax.enable_x64(True):
            run(
                local_comp,
                list(map(_ones, structures.flat_types(local_comp.signature.parameter))),
            )
    except Exception as error:
        notes = getattr(error, "__notes__", [])
        if not _is_ours(error) and not any("(node " in note for note in notes):
            raise
        return False
    return True


def _is_ours(error):
    """Tells a refusal that tff_xla raised itself from an accident."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename.startswith(tuple(tff_xla.__path__))
    return ours and frame.line.startswith("raise") and isinstance(error, _REFUSALS)


def _ones(type_spec):
    if isinstance(type_spec, fl.SequenceType):
        element = tuple(map(_ones, structures.flat_types(type_spec.element)))
        return sequences.Listed([element])
    shape = [2 if size is None else size for size in type_spec.shape or ()]
    one = b"1" if type_spec.dtype.kind == "U" else 1
    return np.full(shape, one, structures.dtype_of(type_spec))


def _traced_or_run(local_comp, inputs):
    try:
        jax.make_jaxpr(lambda: local_comp.function(inputs) and None)()
    except errors.NotCompilableError:
        local_comp.function(inputs)


def _compiled(local_comp, inputs):
    jax.jit(local_comp.function).lower(inputs).compile()


@functools.cache
def _call():
    """Returns a call that every kind of value passes through unchanged."""
    rows = fl.SequenceType(
        (fl.TensorType(np.int32, [None]), fl.TensorType(np.str_, None))
    )
    types = np.float32, *(fl.FederatedType(t, fl.CLIENTS) for t in (np.int64, rows))
    echo = fl.federated_computation(lambda x: x, types)
    columns = [[np.arange(3, dtype=np.int32)], [np.array([b"a", b"", b"bc"], object)]]
    datasets = [
        {"table": "rows", "batch": [2, False], "picks": None},
        {"table": "rows", "batch": None, "picks": [np.array([[2, 0]])]},
    ]
    return {
        "kind": "call",
        "computation": "echo",
        "proto": np.frombuffer(echo.to_proto().SerializeToString(), np.uint8),
        "forget": [],
        "store": {"rows": {"length": 3, "columns": columns}},
        "drop": ["rows"],
        "count": 2,
        "demand": None,
        "build": "echo",
        "atoms": [
            np.ones((), np.float32),
            {"clients": [np.arange(2)]},
            {"clients": datasets},
        ],
    }


def protocol(rng):
    """The worker answers a message and then the next, or stops at a broken frame."""
    wire.send(stream := io.BytesIO(), _call())
    whole = stream.getvalue()
    end = 8 + int.from_bytes(whole[:8], "little")
    if rng.random() < 0.6:
        mutations.of_json(rng, header := json.loads(whole[8:end]))
        text = json.dumps(header).encode()
        mutant = len(text).to_bytes(8, "little") + text + whole[end:]
    else:
        mutant = mutations.of_bytes(rng, whole)
    requests, replies = io.BytesIO(mutant + whole), io.BytesIO()
    with contextlib.suppress(wire.CorruptError):
        server.serve(requests, replies)
    replies.seek(len(wire.GREETING))
    answers = []
    while replies.tell() < len(replies.getvalue()):
        answers.append(wire.receive(replies))
    assert not any("MemoryError" in answer.get("types", ()) for answer in answers)
    assert [answer["kind"] for answer in answers[1:]] in ([], ["result"])
    return bool(answers) and answers[0]["kind"] == "result"


TARGETS = {target.__name__: target for target in (load, graph, hlo, protocol)}
