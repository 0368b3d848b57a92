"""Leaves that are HLO modules, as `tff.jax.computation` makes them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
from jax import custom_batching
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from tff_xla._src import compat, errors, local_computation, structures
from tff_xla._src.frontends import hlo_modules


@dataclasses.dataclass(frozen=True, eq=False)
class _Module:
    """A StableHLO module, and the types of its flat results."""

    code: bytes
    results: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"<{len(self.code)} bytes of StableHLO>"


def from_proto(proto: Any) -> local_computation.LocalComputation:
    """Returns the leaf for a `Computation` that holds an HLO module."""
    signature = fl.Type.from_proto(proto.type)
    inputs, outputs = _indices(proto.xla.parameter), _indices(proto.xla.result)
    types = _bound(outputs, signature.result)
    order = sorted(types)
    if not all(
        isinstance(t, fl.TensorType) and fl.array_shape_is_fully_defined(t.shape)
        for t in types.values()
    ):
        raise NotImplementedError("The results of an HLO leaf must have fixed shapes.")
    parameters = _bound(inputs, signature.parameter)
    code = hlo_modules.read(proto.xla.hlo_module.value, parameters, types)
    avals = [jax.core.ShapedArray(types[i].shape, types[i].dtype) for i in order]
    call = functools.partial(
        _call_p.bind, module=_Module(code, tuple(avals)), kept=tuple(order)
    )
    compiled = jax.jit(custom_batching.sequential_vmap(lambda args: call(*args)))

    def run(values: Sequence[Any]) -> list[Any]:
        if any(jax.export.is_symbolic_dim(n) for x in values for n in x.shape):
            raise errors.NotCompilableError("an HLO module takes only fixed shapes")
        args = dict(zip(inputs, values, strict=True))
        results = compiled([jnp.asarray(args[i]) for i in sorted(args)])
        return [results[order.index(i)] for i in outputs]

    return local_computation.LocalComputation(f"HLO {signature}", signature, run)


def _indices(binding: Any) -> list[int]:
    """Lists where each atom is among the module's flat parameters or results."""
    kind = binding.WhichOneof("binding")
    if kind == "struct":
        return [i for element in binding.struct.element for i in _indices(element)]
    return [binding.tensor.index] if kind else []


def _bound(indices: list[int], type_spec: fl.Type | None) -> dict[int, fl.Type]:
    types = structures.flat_types(type_spec)
    found = dict(zip(indices, types, strict=False))
    if [found.get(i) for i in indices] != types or min(indices, default=0) < 0:
        raise ValueError(f"An HLO leaf is corrupt: it binds {type_spec} to {indices}.")
    return found


def _lower(context: Any, *args: Any, module: _Module, kept: tuple[int, ...]) -> Any:
    parsed = ir.Module.parse(module.code)
    signature = hlo_modules.main_type(parsed)
    name = compat.add_module(context, "hlo_leaf", parsed)
    rest = iter(args)

    def pack(kind: Any) -> Any:
        if not isinstance(kind, ir.TupleType):
            return next(rest)
        return stablehlo.tuple([pack(kind.get_type(i)) for i in range(kind.num_types)])

    def unpack(value: Any) -> list[Any]:
        if not isinstance(value.type, ir.TupleType):
            return [value]
        parts = range(value.type.num_types)
        return [x for i in parts for x in unpack(stablehlo.get_tuple_element(value, i))]

    call = func.CallOp(
        signature.results,
        ir.FlatSymbolRefAttr.get(name),
        list(map(pack, signature.inputs)),
    )
    results = [x for result in call.results for x in unpack(result)]
    return [results[i] for i in kept]


def _evaluate(*args: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call_p.bind, **params))(*args)


_call_p = compat.define_primitive(
    "tff_xla_hlo",
    lambda *_, module, kept: module.results,
    multiple_results=True,
    impl=_evaluate,
    lowering=_lower,
)
