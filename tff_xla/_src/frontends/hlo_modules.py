"""Reads an HLO module as StableHLO, and refuses one that is corrupt."""

import functools
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import federated_language as fl
from jax.extend import mlir as conversions
from jax.extend.mlir import ir

from tff_xla._src import compat


def read(
    module: bytes, parameters: Mapping[int, fl.Type], results: Mapping[int, fl.Type]
) -> bytes:
    """Returns the StableHLO, if its flat parameters and results have these types."""
    code = _converted(module)
    with compat.make_ir_context(), ir.Location.unknown():
        try:
            signature = main_type(ir.Module.parse(code))
        except (ir.MLIRError, KeyError) as error:
            raise _corrupt(str(error)) from None
        takes, gives = _flat(signature.inputs), _flat(signature.results)
        if not (
            all(_fits(kind, parameters.get(i)) for i, kind in takes.items())
            and all(_fits(gives.get(i), type_spec) for i, type_spec in results.items())
        ):
            raise _corrupt(f"its type, {signature}, is not the declared one")
    return code


def main_type(module: Any) -> Any:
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
    return ValueError(f"The HLO module of a leaf is corrupt: {first_line}")


def _flat(kinds: Any) -> dict[int, Any]:
    def parts(kind: Any) -> list[Any]:
        if not isinstance(kind, ir.TupleType):
            return [kind]
        return [x for i in range(kind.num_types) for x in parts(kind.get_type(i))]

    return dict(enumerate(x for kind in kinds for x in parts(kind)))


def _fits(kind: Any, type_spec: fl.Type | None) -> bool:
    if not isinstance(kind, ir.RankedTensorType) or not isinstance(
        type_spec, fl.TensorType
    ):
        return False
    return (
        type_spec.dtype.kind != "U"
        and kind.element_type == compat.dtype_to_ir_type(type_spec.dtype)
        and fl.array_shape_is_compatible_with(type_spec.shape, tuple(kind.shape))
    )
