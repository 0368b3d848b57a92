"""One computation in one context: from its argument to its result."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax

from tff_xla._src import (
    caches,
    compat,
    compiler,
    effects,
    errors,
    local_computation,
    structures,
    tracebacks,
)
from tff_xla._src.client_data import arguments, client_values, per_client
from tff_xla._src.devices import meshes
from tff_xla._src.execution import (
    debug_nans,
    deferred_checks,
    error_context,
    plan_runner,
)
from tff_xla._src.frontends import protos

# Is given the inputs of a plan, what its steps made, and the number of clients.
Inspect = Callable[[dict[Any, Any], dict[Any, Any], int], None]


class Program:
    """Holds no reference to the computation, so that it can be dropped with it."""

    def __init__(
        self,
        computation: Any,
        devices: meshes.Devices,
        read_local: Callable[
            [Any], local_computation.LocalComputation
        ] = protos.from_proto,
        functions: Sequence[Any] = (),
    ) -> None:
        self.signature: fl.FunctionType = computation.type_signature
        self.plan = compiler.make_plan(computation.to_proto(), read_local, functions)
        self._devices = devices
        self._mesh = devices.mesh if len(devices.mesh.shape) > 1 else None
        self._given = None if devices.given_mesh == devices.mesh else devices.given_mesh
        self.runner = plan_runner.Runner(self.plan, devices, _WarnOnce())
        self._tally = effects.turns.Tally()

    def __call__(
        self, argument: Any, default_num_clients: int, inspect: Inspect | None = None
    ) -> Any:
        values, count = self.flat_values(argument, default_num_clients, inspect)
        return client_values.to_python(values, self.signature.result, count)

    def flat_values(
        self, argument: Any, default_num_clients: int, inspect: Inspect | None = None
    ) -> tuple[list[Any], int]:
        """Returns the atoms of the result, and the number of clients."""
        values, count = arguments.flatten_argument(argument, self.signature.parameter)
        count = default_num_clients if count is None else count

        def explain(error: Exception) -> None:
            compat.note_version(error)
            error_context.add_id(
                error, arguments.ids_of(argument, self.signature.parameter)
            )

        with deferred_checks.one_call(explain):
            return self.run(values, count, inspect), count

    def run(
        self, values: list[Any], count: int, inspect: Inspect | None = None
    ) -> list[Any]:
        """Returns the atoms of the result."""
        env = dict(zip(self.plan.inputs, values, strict=True))
        with jax.enable_x64(True), self._mesh_scope(), self._tally.call(count):
            if debug_nans.wanted():
                made = debug_nans.run(self.runner, self._devices, env, count)
            else:
                made = self.runner.run(env, count)
            if inspect is not None:
                inspect(env, made, count)
            if self._given is not None:
                made = {var: _on(self._given, value) for var, value in made.items()}
        return [made[v] if v in made else _passed_on(env[v]) for v in self.plan.outputs]

    def _mesh_scope(self) -> Any:
        """Whatever mesh the caller has set, a leaf's `PartitionSpec`s mean ours."""
        if self._mesh is None and jax.sharding.get_abstract_mesh().empty:
            return contextlib.nullcontext()
        return jax.set_mesh(self._mesh)


def _on(mesh: Any, value: Any) -> Any:
    """Returns an array on the caller's own mesh, so that it combines with theirs."""
    if not isinstance(getattr(value, "sharding", None), jax.NamedSharding):
        return value
    return jax.device_put(value, jax.NamedSharding(mesh, value.sharding.spec))


def _passed_on(value: Any) -> Any:
    """Copies the caller's own arrays, which may change before the result is read."""
    if isinstance(value, per_client.HostData):
        return per_client.HostData.of(
            value.type_spec, per_client.members(value, len(value))
        )
    if isinstance(value, jax.Array):  # Either of the two may be donated.
        with jax.enable_x64(True), debug_nans.unchecked():
            return value.copy()
    return value


class _WarnOnce:
    def __init__(self) -> None:
        self._warned = False

    def __call__(self, causes: plan_runner.Causes) -> None:
        if self._warned:
            return
        parts = dict.fromkeys(
            f"{s.name} is not compiled: {c}" for s, c in causes.items()
        )
        warnings.warn(
            f"{'; '.join(parts)}. That part runs stepwise, which is slower.",
            errors.FallbackWarning,
            stacklevel=tracebacks.stacklevel(),
        )
        self._warned = True  # Not before: a warning that is an error must recur.


_COMBINATIONS = 16


class Programs:
    """A computation has one program for each precision and choice of functions."""

    def __init__(self, comp: Any, devices: meshes.Devices) -> None:
        self._parameter, self._devices = comp.type_signature.parameter, devices
        values = structures.flat_types(self._parameter)
        self._takes_functions = any(isinstance(t, fl.FunctionType) for t in values)
        self._programs = caches.LRUCache[Program](_COMBINATIONS)

    def get(self, comp: Any, argument: Any) -> Program:
        protos: list[Any] = []
        key = [jax.default_matmul_precision.value]  # It is compiled into the program.
        if self._takes_functions:
            protos = self._functions(argument)
            key += [proto.SerializeToString(deterministic=True) for proto in protos]
        return self._programs.get(
            tuple(key), lambda: Program(comp, self._devices, functions=protos)
        )

    def _functions(self, argument: Any) -> list[Any]:
        with structures.inside("argument"):
            found = structures.flatten(argument, self._parameter, _proto_of)
        return [proto for proto in found if proto is not None]


def _proto_of(value: Any, type_spec: fl.Type) -> Any:
    if not isinstance(type_spec, fl.FunctionType):
        return None
    if isinstance(value, fl.framework.PolymorphicComputation):
        value = value.fn_for_argument_type(type_spec.parameter)
    if not isinstance(value, fl.framework.ConcreteComputation):
        raise structures.MismatchError(
            f"a computation {type_spec}", structures.describe(value)
        )
    if not type_spec.is_assignable_from(value.type_signature):
        raise structures.MismatchError(type_spec, str(value.type_signature))
    return value.to_proto()
