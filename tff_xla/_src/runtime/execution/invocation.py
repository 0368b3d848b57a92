"""One computation in one context: from its argument to its result."""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Sequence

import federated_language as fl
import jax
from federated_language.framework import ConcreteComputation
from federated_language.proto.computation_pb2 import Computation

from tff_xla._src.base import caches, compat, errors, tracebacks
from tff_xla._src.base.types import PyTree
from tff_xla._src.compiler.planning import to_plan
from tff_xla._src.frontends import protos, registry
from tff_xla._src.passes import effects
from tff_xla._src.runtime.client_data import arguments, client_values, per_client
from tff_xla._src.runtime.client_data.per_client import HostData, PlanValue
from tff_xla._src.runtime.devices import meshes
from tff_xla._src.runtime.execution import debug_nans, deferred_checks, error_context
from tff_xla._src.runtime.execution.plan_runner import Causes, Runner, Warn
from tff_xla._src.runtime.execution.stepwise import Env
from tff_xla._src.values import structures

# A callback that gets a plan's inputs, what its steps made, and the number of clients.
Inspect = Callable[[Env, Env, int], None]
Values = list[PlanValue]

_PROGRAMS = 16  # For each computation.


class Program:
    """A computation's plan, ready to be called on the devices of one context."""

    def __init__(
        self,
        computation: ConcreteComputation,
        devices: meshes.Devices,
        read_local: to_plan.LocalReader = protos.from_proto,
        functions: Sequence[Computation] = (),
        differentiable: bool = False,
        warn: Warn | None = None,
    ) -> None:
        self.signature: fl.FunctionType = computation.type_signature
        proto = registry.proto_of(computation)
        join_from = math.inf if differentiable else _join_from(devices)
        self.plan = to_plan.make_plan(proto, read_local, functions, join_from)
        self._mesh = devices.mesh if len(devices.mesh.shape) > 1 else None
        self._given = None if devices.given_mesh == devices.mesh else devices.given_mesh
        self.runner = Runner(self.plan, devices, warn or _WarnOnce())
        self.tally = effects.turns.Tally()

    def __call__(
        self, argument: object, default_num_clients: int, inspect: Inspect | None = None
    ) -> PyTree:
        values, count = self.flat_values(argument, default_num_clients, inspect)
        return client_values.to_python(values, self.signature.result, count)

    def flat_values(
        self, argument: object, default_num_clients: int, inspect: Inspect | None = None
    ) -> tuple[Values, int]:
        """Returns the flat values of the result, and the number of clients."""
        reader = arguments.read_argument(argument, self.signature.parameter)
        values, cohort = reader.flat_values, reader.cohort
        count = default_num_clients if reader.count is None else reader.count

        def explain(error: Exception) -> None:
            compat.note_version(error)
            error_context.add_id(error, None if cohort is None else cohort.ids)

        with deferred_checks.one_call(explain):
            return self.run(values, count, inspect), count

    def run(self, values: Values, count: int, inspect: Inspect | None = None) -> Values:
        """Returns the flat values of the result, given those of the argument."""
        env = dict(zip(self.plan.inputs, values, strict=True))
        with jax.enable_x64(True), self._mesh_scope(), self.tally.call(count):
            if debug_nans.wanted():
                made = debug_nans.run(self.runner, env, count)
            else:
                made = self.runner.run(env, count)
            if inspect is not None:
                inspect(env, made, count)
            if self._given is not None:
                made = {var: _on(self._given, value) for var, value in made.items()}
        return [made[v] if v in made else _passed_on(env[v]) for v in self.plan.outputs]

    def _mesh_scope(self) -> contextlib.AbstractContextManager[object]:
        """Makes `PartitionSpec`s in the user's code mean our mesh, whatever is set."""
        if self._mesh is None and jax.sharding.get_abstract_mesh().empty:
            return contextlib.nullcontext()
        return jax.set_mesh(self._mesh)


def _on(mesh: jax.sharding.Mesh, value: PlanValue) -> PlanValue:
    """Returns an array on the caller's own mesh, so that it combines with theirs."""
    if not isinstance(sharding := getattr(value, "sharding", None), jax.NamedSharding):
        return value
    return jax.device_put(value, jax.NamedSharding(mesh, sharding.spec))


def _passed_on(value: PlanValue) -> PlanValue:
    """Copies the caller's own arrays, which may change before the result is read."""
    if isinstance(value, HostData):
        return HostData.of(value.type_spec, per_client.members(value, len(value)))
    if isinstance(value, jax.Array):  # Donating one would delete the other too.
        with jax.enable_x64(True), debug_nans.unchecked():
            return value.copy()
    return value


class _WarnOnce:
    def __init__(self) -> None:
        self._warned = False

    def __call__(self, causes: Causes) -> None:
        if self._warned:
            return
        parts = {f"{s.name} is not compiled: {c}": None for s, c in causes.items()}
        warnings.warn(
            f"{'; '.join(parts)}. That part runs stepwise, which is slower.",
            errors.FallbackWarning,
            stacklevel=tracebacks.stacklevel(),
        )
        self._warned = (
            True  # Set last, so that a warning made an error is raised again.
        )


def _join_from(devices: meshes.Devices) -> float:
    """Returns from what number on small tensors are joined, to be summed as one.

    It is low with our kernels, since they split the sum again without a copy.
    """
    if len(devices.mesh.axis_names) > 1:  # Joining would lose the user's sharding.
        return math.inf
    return 8 if devices.options.calls_kernels else 256


class Programs:
    """A computation has one program for each precision and choice of functions."""

    def __init__(self, comp: ConcreteComputation, devices: meshes.Devices) -> None:
        self._parameter, self._devices = comp.type_signature.parameter, devices
        types = structures.flat_types(self._parameter)
        self._takes_functions = any(isinstance(t, fl.FunctionType) for t in types)
        self._programs = caches.LRUCache[tuple[Program, object]](_PROGRAMS)

    def get(
        self, comp: ConcreteComputation, argument: object, differentiable: bool = False
    ) -> Program:
        """Returns the program for a call with this argument."""
        passed: list[ConcreteComputation] = []
        if self._takes_functions:
            with structures.inside("argument"):
                found = structures.flatten(argument, self._parameter, _as_function)
            passed = [function for function in found if function is not None]
        functions = list(map(registry.proto_of, passed))
        key = (
            jax.default_matmul_precision.value,  # It is compiled into the program.
            differentiable,
            *(proto.SerializeToString(deterministic=True) for proto in functions),
        )
        programs = self._programs

        def make() -> tuple[Program, object]:
            # The plan holds the JAX functions of what was passed, so it goes with that.
            watchers = [
                weakref.ref(function, lambda _: programs.forget(key))
                for function, proto in zip(passed, functions, strict=True)
                if any(registry.entries_in(proto))
            ]
            read = protos.from_proto
            return Program(
                comp, self._devices, read, functions, differentiable
            ), watchers

        return programs.get(key, make)[0]


def _as_function(value: object, type_spec: fl.Type) -> ConcreteComputation | None:
    if not isinstance(type_spec, fl.FunctionType):
        return None
    if isinstance(value, fl.framework.PolymorphicComputation):
        value = value.fn_for_argument_type(type_spec.parameter)
    if not isinstance(value, ConcreteComputation):
        got = structures.describe(value)
        raise structures.MismatchError(f"a computation {type_spec}", got)
    if not type_spec.is_assignable_from(value.type_signature):
        raise structures.MismatchError(type_spec, str(value.type_signature))
    return value
