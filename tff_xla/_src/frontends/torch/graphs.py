"""An exported program as plain data, which needs no fake tensors to run."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind

from tff_xla._src.frontends.torch import tensors

# Where and how PyTorch would store a result. A step's `result` has the dtype.
_IGNORED = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


@dataclasses.dataclass(frozen=True)
class Ref:
    """An input, a constant, or the result of an earlier step."""

    name: str
    index: int | None = None  # If the step has several results.


@dataclasses.dataclass(frozen=True)
class Type:
    """A tensor's shape, with expressions for sizes that vary, and PyTorch's dtype."""

    shape: tuple[int | sympy.Basic, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Step:
    """One op. An argument is a `Ref`, an expression, a constant, or a list of them."""

    name: str
    op: str  # Such as "add.Tensor".
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any  # A `Type`, a list of them, or `None`.


@dataclasses.dataclass(frozen=True)
class Graph:
    """A function of tensors.

    Attributes:
        inputs: The arguments by name, in their order.
        constants: The other tensors that the code read.
        steps: The ops, in their order.
        result: A pytree, whose leaves have the form of a step's arguments.
        written: The last value of each argument that the code changed in place.
        guards: What must be true of the inputs' sizes for the graph to hold.
    """

    inputs: Mapping[str, Type]
    constants: Mapping[str, np.ndarray]
    steps: Sequence[Step]
    result: Any
    written: Mapping[int, Ref]
    guards: Sequence[sympy.Basic]


def op_name(op: Any) -> str:
    return str(op).removeprefix("aten.")


def type_of(value: Any) -> Any:
    """Returns the `Type` of a fake tensor, or of each in a list."""
    if isinstance(value, list | tuple):
        return [type_of(x) for x in value]
    if not isinstance(value, torch.Tensor):
        return None
    return Type(tuple(map(_argument, value.shape)), tensors.numpy_dtype(value.dtype))


def read(
    program: torch.export.ExportedProgram,
    types: Sequence[Type],
    guards: Sequence[sympy.Basic],
    tree: Any,
) -> Graph:
    """Reads a program without ops in place, whose arguments have these types."""
    signature, nodes = program.graph_signature, list(program.graph.nodes)
    names = list(signature.user_inputs)
    outputs, written = [], {}
    results = _argument(nodes[-1].args[0])
    for spec, value in zip(signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(value)
        else:
            written[names.index(spec.target)] = value
    inputs = dict(zip(names, types, strict=True))
    steps = [_step(node) for node in nodes if _is_step(node)]
    copies = {name: x.copy() for name, x in constants(program).items()}
    result = jax.tree.unflatten(tree, outputs)
    return Graph(inputs, copies, steps, result, written, guards)


def constants(program: torch.export.ExportedProgram) -> dict[str, np.ndarray]:
    held = {**program.state_dict, **program.constants}
    return {
        spec.arg.name: tensors.to_numpy(held[spec.target])
        for spec in program.graph_signature.input_specs
        if spec.kind != InputKind.USER_INPUT
    }


def outline(program: torch.export.ExportedProgram) -> list[Any]:
    """Lists all ops and their arguments, without the names that PyTorch gave them."""
    numbers: dict[torch.fx.Node, int] = {}

    def described(node: torch.fx.Node) -> Any:
        return [numbers[node]] if node in numbers else _argument(node)

    lines = []
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if not _is_about_sizes(node):
                numbers[node] = len(numbers)
                op = op_name(node.target) if node.op == "call_function" else node.op
                lines.append(
                    (op, torch.fx.map_arg((node.args, node.kwargs), described))
                )
    return lines


def refs(arguments: Any) -> list[Ref]:
    """Lists what nested arguments read."""
    return [x for x in jax.tree.leaves(arguments) if isinstance(x, Ref)]


def _is_step(node: torch.fx.Node) -> bool:
    is_call = node.op == "call_function" and node.target is not operator.getitem
    return is_call and not _is_about_sizes(node)


def _is_about_sizes(node: torch.fx.Node) -> bool:
    """Arithmetic on sizes is in expressions, and assertions about them in guards."""
    if node.op == "output":
        return False
    return isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float)) or op_name(
        node.target
    ).startswith(("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range"))


def _step(node: torch.fx.Node) -> Step:
    args = list(node.args)
    kwargs = {k: x for k, x in node.kwargs.items() if k not in _IGNORED}
    # An op's schema has no public name.
    if schema := getattr(node.target, "_schema", None):
        for parameter in schema.arguments[len(args) :]:
            if not parameter.kwarg_only:
                args.append(kwargs.pop(parameter.name, parameter.default_value))
    return Step(
        node.name,
        op_name(node.target),
        _argument(args),
        {name: _argument(x) for name, x in kwargs.items()},
        type_of(node.meta.get("val")),
    )


def _argument(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_argument(item) for item in x]
    if isinstance(x, _SYMBOLIC):
        return int(x.node.expr) if x.node.expr.is_Integer else x.node.expr
    if isinstance(x, torch.dtype):
        return tensors.numpy_dtype(x)
    if isinstance(x, torch.device | torch.layout | torch.memory_format):
        return None
    if not isinstance(x, torch.fx.Node):
        return x
    if isinstance(value := x.meta.get("val"), (*_SYMBOLIC, int, float)):
        return _argument(value)
    if x.target is operator.getitem:
        return Ref(x.args[0].name, x.args[1])
    return Ref(x.name)
