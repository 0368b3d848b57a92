"""Computations that take other computations as arguments."""

from typing import Any

import federated_language as fl
import jax

from tff_xla._src import structures
from tff_xla._src.runtime import caches, devices, program

_COMBINATIONS = 16


class Programs:
    """A computation has one program for each precision and choice of functions."""

    def __init__(self, comp: Any, where: devices.Devices) -> None:
        self._parameter, self._devices = comp.type_signature.parameter, where
        atoms = structures.atom_types(self._parameter)
        self._takes_functions = any(isinstance(t, fl.FunctionType) for t in atoms)
        self._programs = caches.Recent[program.Program](_COMBINATIONS)

    def get(self, comp: Any, argument: Any) -> program.Program:
        protos: list[Any] = []
        key = [jax.default_matmul_precision.value]  # It is compiled into the program.
        if self._takes_functions:
            protos = self._functions(argument)
            key += [proto.SerializeToString(deterministic=True) for proto in protos]
        return self._programs.get(
            tuple(key), lambda: program.Program(comp, self._devices, functions=protos)
        )

    def _functions(self, argument: Any) -> list[Any]:
        with structures.inside("argument"):
            found = structures.flatten(argument, self._parameter, _proto_of)
        return [proto for proto in found if proto is not None]


def _proto_of(value: Any, spec: fl.Type) -> Any:
    if not isinstance(spec, fl.FunctionType):
        return None
    if isinstance(value, fl.framework.PolymorphicComputation):
        value = value.fn_for_argument_type(spec.parameter)
    if not isinstance(value, fl.framework.ConcreteComputation):
        raise structures.MismatchError(
            f"a computation {spec}", structures.describe(value)
        )
    if not spec.is_assignable_from(value.type_signature):
        raise structures.MismatchError(spec, str(value.type_signature))
    return value.to_proto()
