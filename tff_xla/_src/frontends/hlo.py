"""Local computations that are HLO modules, as `tff.jax.computation` makes them.

The module is converted to StableHLO and checked against its declared type. A primitive
of our own then adds it to the program that JAX lowers.
"""

import dataclasses
import functools
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
from federated_language.proto import computation_pb2
from jax import custom_batching
from jax.extend import mlir as conversions
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from tff_xla._src.base import compat, errors
from tff_xla._src.base.types import Arrays, Aval
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values import structures


@dataclasses.dataclass(frozen=True, eq=False)
class _Module:
    """A StableHLO module, and the types of its flat results."""

    code: bytes
    results: tuple[Aval, ...]

    def __repr__(self) -> str:
        return f"<{len(self.code)} bytes of StableHLO>"


def from_proto(proto: computation_pb2.Computation) -> LocalComputation:
    """Returns the local computation of a proto that holds an HLO module."""
    signature = fl.Type.from_proto(proto.type)
    inputs, outputs = _indices(proto.xla.parameter), _indices(proto.xla.result)
    types = _bound(outputs, signature.result)
    order = sorted(types)
    if not all(
        isinstance(t, fl.TensorType) and fl.array_shape_is_fully_defined(t.shape)
        for t in types.values()
    ):
        raise NotImplementedError(
            "The results of an HLO module must have fixed shapes."
        )
    parameters = _bound(inputs, signature.parameter)
    code = _stablehlo(proto.xla.hlo_module.value, parameters, types)
    avals = [jax.core.ShapedArray(types[i].shape, types[i].dtype) for i in order]
    module = _Module(code, tuple(avals))
    call = functools.partial(_call_p.bind, module=module, kept=tuple(order))
    compiled = jax.jit(custom_batching.sequential_vmap(lambda args: call(*args)))

    def run(values: Sequence[Any]) -> Arrays:
        if any(jax.export.is_symbolic_dim(n) for x in values for n in x.shape):
            raise errors.NotCompilableError("an HLO module takes only fixed shapes")
        args = dict(zip(inputs, values, strict=True))
        results = compiled([jnp.asarray(args[i]) for i in sorted(args)])
        return [results[order.index(i)] for i in outputs]

    return LocalComputation(f"HLO {signature}", signature, run)


def _indices(binding: computation_pb2.Xla.Binding) -> list[int]:
    """Lists where each flat value is among the module's parameters or results."""
    kind = binding.WhichOneof("binding")
    if kind == "struct":
        return [i for element in binding.struct.element for i in _indices(element)]
    return [binding.tensor.index] if kind else []


def _bound(indices: list[int], type_spec: fl.Type | None) -> dict[int, fl.Type]:
    types = structures.flat_types(type_spec)
    found = dict(zip(indices, types, strict=False))
    if [found.get(i) for i in indices] != types or min(indices, default=0) < 0:
        raise ValueError(f"An HLO proto is corrupt: it binds {type_spec} to {indices}.")
    return found


def _stablehlo(
    module: bytes, parameters: Mapping[int, fl.Type], results: Mapping[int, fl.Type]
) -> bytes:
    """Returns the StableHLO, if its flat parameters and results have these types."""
    code = _converted(module)
    with compat.make_ir_context(), ir.Location.unknown():
        try:
            signature = _main_type(ir.Module.parse(code))
        except (ir.MLIRError, KeyError) as error:
            raise _corrupt(str(error)) from None
        takes, gives = _flat(signature.inputs), _flat(signature.results)
        if not (
            all(_fits(kind, parameters.get(i)) for i, kind in takes.items())
            and all(_fits(gives.get(i), type_spec) for i, type_spec in results.items())
        ):
            raise _corrupt(f"its type, {signature}, is not the declared one")
    return code


def _main_type(module: ir.Module) -> ir.FunctionType:
    """Returns the function type of a parsed module."""
    return ir.SymbolTable(module.operation)["main"].type  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=32)
def _converted(module: bytes) -> bytes:
    # XLA aborts the process on some corrupt modules, so a child goes first.
    command = [sys.executable, "-P", "-c", compat.CONVERT_HLO]
    trial = subprocess.run(command, input=module, capture_output=True, check=False)
    if trial.returncode not in (0, 1):
        raise _corrupt("XLA crashes on it")
    try:
        return conversions.hlo_to_stablehlo(module)
    except (RuntimeError, ValueError) as error:
        raise _corrupt(str(error)) from None


def _corrupt(cause: str) -> ValueError:
    first_line = cause.partition("\n")[0]
    return ValueError(f"The HLO module is corrupt: {first_line}")


def _flat(kinds: Iterable[ir.Type]) -> dict[int, ir.Type]:
    def parts(kind: ir.Type) -> list[ir.Type]:
        if not isinstance(kind, ir.TupleType):
            return [kind]
        return [x for i in range(kind.num_types) for x in parts(kind.get_type(i))]

    return dict(enumerate(x for kind in kinds for x in parts(kind)))


def _fits(kind: ir.Type | None, type_spec: fl.Type | None) -> bool:
    return (
        isinstance(kind, ir.RankedTensorType)
        and isinstance(type_spec, fl.TensorType)
        and type_spec.dtype.kind != "U"
        and kind.element_type == compat.dtype_to_ir_type(type_spec.dtype)
        and fl.array_shape_is_compatible_with(type_spec.shape, tuple(kind.shape))
    )


def _lower(
    context: compat.LoweringContext,
    *args: ir.Value,
    module: _Module,
    kept: tuple[int, ...],
) -> list[ir.Value]:
    parsed = ir.Module.parse(module.code)
    signature = _main_type(parsed)
    name = compat.add_module(context, "hlo_module", parsed)
    rest = iter(args)

    def pack(kind: ir.Type) -> ir.Value:
        if not isinstance(kind, ir.TupleType):
            return next(rest)
        return stablehlo.tuple([pack(kind.get_type(i)) for i in range(kind.num_types)])

    def unpack(value: ir.Value) -> list[ir.Value]:
        if not isinstance(value.type, ir.TupleType):
            return [value]
        parts = range(value.type.num_types)
        return [x for i in parts for x in unpack(stablehlo.get_tuple_element(value, i))]

    operands = list(map(pack, signature.inputs))
    call = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), operands)
    results = [x for result in call.results for x in unpack(result)]
    return [results[i] for i in kept]


def _evaluate(*args: jax.Array, **params: object) -> Arrays:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call_p.bind, **params))(*args)


_call_p = compat.define_primitive(
    "tff_xla_hlo",
    lambda *_, module, kept: module.results,
    multiple_results=True,
    impl=_evaluate,
    lowering=_lower,
)
