"""Graphs that are corrupt, or at the limits of docs/limits.md."""

import federated_language as fl
import numpy as np
import pytest
from federated_language.proto import computation_pb2

from tff_xla._src.frontends.tensorflow.graph import schema

pytestmark = pytest.mark.usefixtures("compiled")
FLOAT32, INT32 = 1, 3  # TensorFlow's codes.


def node(name, op, *inputs, **attributes):
    entries = [{"key": key, "value": value} for key, value in attributes.items()]
    return {"name": name, "op": op, "input": inputs, "attr": entries}


def call(name, function, x):
    return node(name, "PartitionedCall", x, f={"func": {"name": function}})


def branch(name, function, x):
    callee = {"func": {"name": function}}
    return node(
        name, "If", x, x, then_branch=callee, else_branch={"func": {"name": "f0"}}
    )


def function(name, *nodes):
    """Takes `x` and returns `y`."""
    signature = {"name": name, "input": [{"name": "x"}], "output": [{"name": "y"}]}
    return {"signature": signature, "node": nodes, "ret": [{"key": "y", "value": "y"}]}


def constant(name, shape, values, dtype=FLOAT32):
    sizes = {"dim": [{"size": size} for size in shape]}
    tensor = {"dtype": dtype, "shape": sizes, "float32": values}
    return node(name, "Const", value={"tensor": tensor})


def computation(nodes, functions=(), edit=bytes):
    """Returns the graph from the scalar `x` to the scalar `y`."""
    graph = type(schema.parse_graph(b""))(
        node=[node("x", "Placeholder"), *nodes], library={"function": functions}
    )
    signature = fl.FunctionType(np.float32, np.float32)
    proto = computation_pb2.Computation(type=signature.to_proto())
    proto.tensorflow.graph_def.value = edit(graph.SerializeToString())
    proto.tensorflow.parameter.tensor.tensor_name = "x:0"
    proto.tensorflow.result.tensor.tensor_name = "y:0"
    return fl.framework.ConcreteComputation.from_proto(proto)


def nest(depth, body):
    """The innermost function negates, and each other is `body` of the one before."""
    functions = [function(f"f{i + 1}", *body(f"f{i}")) for i in range(depth - 1)]
    first = function("f0", node("y", "Neg", "x"))
    return computation([call("y", f"f{depth - 1}", "x")], [first, *functions])


def once(f):
    return [call("y", f, "x")]


def twice(f):
    return [call("half", f, "x"), call("y", f, "half")]


@pytest.mark.parametrize(("depth", "body"), [(100, once), (4, twice)])
def test_nested_functions(depth, body):
    assert nest(depth, body)(2.0) == (-2 if body is once else 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tff_xla.FallbackWarning")
@pytest.mark.parametrize("depth", [20, 100])
def test_nested_branches(depth):
    assert nest(depth, lambda f: [branch("y", f, "x")])(2.0) == -2


@pytest.mark.parametrize(
    ("depth", "body", "message"),
    [
        (101, once, "more than 100 deep"),
        (2000, once, "more than 100 deep"),
        (60, twice, "the limit is 1,000,000"),
        (3, lambda _: once("f2"), "`f2` is recursive"),
        (3, lambda f: once({"f0": "f2", "f1": "f1"}[f]), "`f2` is recursive"),
    ],
)
def test_functions_past_the_limits(depth, body, message):
    with pytest.raises(NotImplementedError, match=message):
        nest(depth, body)(2.0)


def test_a_constant_repeats_its_last_value():
    nodes = [constant("c", [2, 3], [1, 2]), constant("axes", [2], [], INT32)]
    nodes[1]["attr"][0]["value"]["tensor"]["int32"] = [0, 1]
    assert computation([*nodes, node("y", "Sum", "c", "axes")])(0.0) == 11


GIBIBYTES = [constant(f"c{i}", [2**28], [1, 2]) for i in range(5)]


@pytest.mark.filterwarnings("ignore::tff_xla.FallbackWarning")
@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([constant("y", [2**40, 2**40], [1])], "limit is 4 GiB"),
        ([*GIBIBYTES, node("y", "AddN", *(c["name"] for c in GIBIBYTES))], "4 GiB"),
        ([constant("y", [-1], [1])], "impossible shape"),
        ([constant("y", [], [], INT32)], "gives int32 for a float32"),
        ([node("y", "Neg", "x"), node("y", "Abs", "x")], "two nodes `y`"),
        ([node("y", "Neg", "x:1")], "lacks the tensor `x:1`"),
        ([node("y", "NoOp")], "lacks the tensor `y:0`"),
        ([node("y", "Neg", "y")], "cycle through `y`"),
        ([call("y", "gone", "x")], "lacks the function `gone`"),
    ],
)
def test_corrupt_graphs(nodes, message):
    with pytest.raises(ValueError, match=message):
        computation(nodes)(2.0)


def test_a_name_that_is_not_utf8():
    with pytest.raises(ValueError, match="graph is corrupt"):
        computation([node("y", "Neg", "x")], edit=lambda b: b.replace(b"x", b"\xff"))(
            2.0
        )
