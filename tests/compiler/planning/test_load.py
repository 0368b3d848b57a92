"""Files and protos that are corrupt, or past the limits of docs/limits.md."""

import gzip
import subprocess
import sys
import tracemalloc

import federated_language as fl
import numpy as np
import pytest
from federated_language.proto import computation_pb2

import tff_xla
from tests import programs
from tests.conformance import replay
from tests.fuzzing import mutations, targets
from tff_xla._src.compiler.planning import to_plan

Node = computation_pb2.Computation
SCALAR = fl.TensorType(np.int32)


@pytest.fixture
def load(tmp_path):
    def load(contents):
        data = contents if isinstance(contents, bytes) else contents.SerializeToString()
        (tmp_path / "file").write_bytes(data)
        return tff_xla.load(tmp_path / "file")

    return load


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_is_cut_anywhere(load, pack):
    whole = pack(replay.load("core/sum_int32").to_proto().SerializeToString())
    for end in range(len(whole)):
        with pytest.raises(ValueError, match="file is not a whole"):
            load(whole[:end])


@pytest.mark.slow
def test_a_file_that_expands_hugely_is_not_read_to_its_end(load):
    bomb = gzip.compress(bytes(2**22)) * 2**8  # 1 GiB, from 1 MB.
    with pytest.raises(ValueError, match="more than 134,217,728 bytes"):
        load(bomb)


def test_no_file_expands_beyond_what_protobuf_holds(load, monkeypatch):
    monkeypatch.setattr("tff_xla._src.compiler.planning.load._LARGEST", 1000)
    with pytest.raises(ValueError, match="more than 1,000 bytes"):
        load(gzip.compress(bytes(1001)))


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        file.truncate(2**31)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="larger than the 2 GiB"):
            tff_xla.load(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_missing_file_is_not_called_corrupt(tmp_path):
    with pytest.raises(FileNotFoundError):
        tff_xla.load(tmp_path / "file")


@pytest.mark.slow
def test_loading_leaves_the_choice_of_devices_to_the_context():
    cases = ["learning/fed_avg_linear_next", "xla_leaves/affine"]
    code = """
import sys, jax, tff_xla
for path in sys.argv[1:]:
    tff_xla.load(path)
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""
    paths = [targets.CASES / case / "computation.pb.gz" for case in cases]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def name(text):
    return Node(reference={"name": text})


def call(function, argument):
    return Node(call={"function": function, "argument": argument})


def function(body):
    return Node(**{"lambda": {"parameter_name": "x", "result": body}})


def program(bindings, result):
    """Returns a function of `x`, declared as `int32 -> int32`."""
    named = [{"name": key, "value": value} for key, value in bindings.items()]
    proto = function(Node(block={"local": named, "result": result}))
    proto.type.CopyFrom(fl.FunctionType(SCALAR, SCALAR).to_proto())
    return proto


def chain(length, body):
    """Each function is `body` of the one before it."""
    bindings = {"f0": function(name("x"))}
    for i in range(length):
        bindings[f"f{i + 1}"] = function(body(name(f"f{i}")))
    return program(bindings, call(name(f"f{length}"), name("x")))


def once(f):
    return call(f, name("x"))


def pair(x):
    return Node(struct={"element": [{"value": x}, {"value": x}]})


def select(source, index):
    return Node(selection={"source": source, "index": index})


def nested(depth):
    proto = program({}, name("x"))
    node = getattr(proto, "lambda").result.block.result
    for _ in range(depth):
        node = node.block.result
    node.reference.name = "x"
    return proto


def zero(shape):
    type_spec = fl.TensorType(np.int32, shape).to_proto()
    return Node(type=type_spec, intrinsic={"uri": "generic_zero"})


BAD = {
    "does not define": lambda: program({"y": name("y")}, name("y")),
    "field 2 that": lambda: program({}, select(pair(name("x")), 2)),
    "field -1 that": lambda: program({}, select(pair(name("x")), -1)),
    "field 0 that": lambda: program({}, select(name("x"), 0)),
    "not a function": lambda: program({}, once(name("x"))),
    "is empty": lambda: program({}, Node()),
    "without end": lambda: program(
        {"f": function(once(name("x")))}, call(name("f"), name("f"))
    ),
    "recursion limit": lambda: chain(2000, once),
    # A struct of 2**60 tensors.
    "its result is not of": lambda: program(
        {"x": name("x")} | {"x" * (i + 1): pair(name("x" * i)) for i in range(1, 61)},
        name("x" * 61),
    ),
    "Error parsing": lambda: nested(100),
    "limit is 4 GiB": lambda: program({"y": zero([2**20, 2**20])}, name("x")),
}


@pytest.mark.parametrize("message", BAD)
def test_malformed_programs(load, message):
    with pytest.raises(ValueError, match=message):
        load(BAD[message]())


def test_a_program_of_too_many_calls(load, monkeypatch):
    assert to_plan._MAX_CALLS == 200_000  # As documented, but slow to reach.
    monkeypatch.setattr(to_plan, "_MAX_CALLS", 2000)
    with pytest.raises(ValueError, match="more than 2,000 calls"):
        load(chain(60, lambda f: call(f, once(f))))


@pytest.mark.parametrize(
    "proto", [chain(200, once), nested(40)], ids=["calls", "blocks"]
)
def test_programs_within_the_limits(load, compiled, proto):
    assert load(proto)(7) == 7


def total():
    return fl.federated_computation(
        lambda x: fl.federated_sum(x), programs.at_clients(np.int32)
    ).to_proto()


def test_the_clients_values_cannot_pass_for_the_servers(load):
    proto = total()
    for message in mutations.messages(proto):
        if isinstance(message, computation_pb2.Intrinsic):
            message.uri = "federated_broadcast"
    with pytest.raises(ValueError, match="its result is not of its declared type"):
        load(proto)


def test_an_argument_of_another_type_than_declared_is_refused_at_a_call(compiled):
    proto = total()
    proto.type.function.parameter.CopyFrom(programs.at_clients(np.float32).to_proto())
    with pytest.raises(ValueError, match="argument of `federated_sum` is not of"):
        fl.framework.ConcreteComputation.from_proto(proto)([1.5])


@pytest.mark.parametrize(("position", "byte"), [(311, 10), (1680, 0)])
@pytest.mark.slow
def test_hlo_on_which_xla_aborts_or_faults(load, position, byte):
    path = targets.CASES / "xla_leaves/loop_per_client/computation.pb.gz"
    proto = Node.FromString(gzip.decompress(path.read_bytes()))
    [xla] = [m for m in mutations.messages(proto) if isinstance(m, computation_pb2.Xla)]
    module = bytearray(xla.hlo_module.value)
    module[position] = byte
    xla.hlo_module.value = bytes(module)
    with pytest.raises(ValueError, match=r"HLO module .*is corrupt"):
        load(proto)
