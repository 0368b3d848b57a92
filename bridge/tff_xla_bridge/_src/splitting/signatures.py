"""What a node gives, and how it passes tensors to the functions that it calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef

from tff_xla_bridge._src.data import graphs, ops
from tff_xla_bridge._src.data.graphs import NodeDef
from tff_xla_bridge._src.splitting import bodies
from tff_xla_bridge._src.splitting.bodies import CannotSplitError, Functions

# By the end of an op's name, the attribute with the types of what it passes on.
_PASSED = {"PartitionedCall": "Tin", "If": "Tin", "Case": "Tin", "While": "T"}


def output(node: NodeDef, tensor: str, functions: Functions) -> tuple[int, int]:
    """Returns the position of a tensor among all that its node gives, and its dtype."""
    name = tensor.split(":")[1] if tensor.count(":") == 2 else None
    dtypes: list[int] = []
    position = bodies.position_of(tensor)
    for arg in _definition(node, functions).output_arg:
        position += len(dtypes) * (arg.name == name)
        dtypes += _dtypes(node, arg)
    if position >= len(dtypes):
        raise CannotSplitError
    return position, dtypes[position]


def passed(node: NodeDef, functions: Functions) -> range:
    """Returns which of a node's inputs are the last arguments of its functions."""
    if node.op in functions:
        return range(len(bodies.data_inputs(node)))
    start, attr = 0, _types_attr(node)
    for arg in _definition(node, functions).input_arg:
        count = len(_dtypes(node, arg))
        if arg.type_list_attr == attr:
            return range(start, start + count)
        start += count
    raise CannotSplitError


def add_inputs(
    node: NodeDef, tensors: Sequence[str], dtypes: Sequence[int], functions: Functions
) -> None:
    """Makes a node pass more tensors to its functions, which must come to take them."""
    end = passed(node, functions).stop
    node.input[:] = [*node.input[:end], *tensors, *node.input[end:]]
    if node.op not in functions:
        node.attr[_types_attr(node)].list.type.extend(dtypes)
    if node.op.endswith("While") and node.attr["output_shapes"].list.shape:
        for _ in tensors:
            node.attr["output_shapes"].list.shape.add(unknown_rank=True)
    node.attr.pop("_output_shapes", None)


def add_arguments(
    function: FunctionDef, dtypes: Mapping[str, int], is_loop_body: bool
) -> None:
    """Gives a function more arguments, by name. A loop's body gives them back."""
    function.attr.pop("_input_shapes", None)
    for name, dtype in dtypes.items():
        function.signature.input_arg.add(name=name, type=dtype)
        if is_loop_body:
            function.signature.output_arg.add(name=f"{name}_again", type=dtype)
            function.ret[f"{name}_again"] = name


def loop_body(node: NodeDef) -> str | None:
    """Returns the name of the function that is the node's body, if it is a loop."""
    return node.attr["body"].func.name if node.op.endswith("While") else None


def _types_attr(node: NodeDef) -> str:
    if "Dataset" in node.op and len(graphs.functions_of(node)) == 1:
        return "Targuments"
    for ending, attr in _PASSED.items():
        if node.op.endswith(ending):
            return attr
    raise CannotSplitError


def _definition(node: NodeDef, functions: Functions) -> Any:
    if node.op in functions:
        return functions[node.op].signature
    if (definition := ops.definition(node.op)) is None:
        raise CannotSplitError
    return definition


def _dtypes(node: NodeDef, arg: Any) -> list[int]:
    """Lists the dtypes of the tensors of one input or output of an op."""

    def attr(name: str) -> Any:  # A graph leaves out those that have their default.
        if name in node.attr:
            return node.attr[name]
        return next(
            a for a in ops.definition(node.op).attr if a.name == name
        ).default_value

    if arg.type_list_attr:
        return list(attr(arg.type_list_attr).list.type)
    count = attr(arg.number_attr).i if arg.number_attr else 1
    return [arg.type or attr(arg.type_attr).type] * count
