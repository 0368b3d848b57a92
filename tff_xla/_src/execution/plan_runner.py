"""Runs a plan: compiled, and stepwise only where it must."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax

from tff_xla._src import caches, lowering
from tff_xla._src.client_data import per_client
from tff_xla._src.compiler import plan as plans
from tff_xla._src.compiler import stages
from tff_xla._src.compiler.plan import Plan, Step, Var
from tff_xla._src.devices import meshes
from tff_xla._src.execution import executable, fast_path, operands, stepwise
from tff_xla._src.packing import packer
from tff_xla._src.sequences import columns, pytrees

_EXECUTABLES = 16  # For each plan.
_CROWD, _CPU_CHUNK = 64, 8  # Clients on a CPU device, and how many tiny ones at once.
_SMALL_CHUNK = 8  # Fewer rows would not be worth compiling again.

Causes = dict[Step, str]


class Runner:
    """Holds the executables of one plan."""

    def __init__(
        self, plan: Plan, devices: meshes.Devices, warn: Callable[[Causes], None]
    ) -> None:
        made = {var for step in plan.steps for var in step.outputs}
        # What only passes through, such as strings, never enters the program.
        outputs = tuple(dict.fromkeys(var for var in plan.outputs if var in made))
        self.plan = Plan(plans.free_vars(plan.steps), plan.steps, outputs)
        self._devices, self._warn = devices, warn
        self._packer = packer.Packer(self.plan, devices)
        self._executables = caches.LRUCache[executable.Executable | Causes](
            _EXECUTABLES
        )
        self._repeats = fast_path.Last(devices.mesh)
        self._fitting: int | None = None  # The largest chunk, once one did not fit.
        self._splits = caches.LRUCache[list["Runner | Step"]](_EXECUTABLES)
        self._client_steps = frozenset(filter(plans.involves_clients, plan.steps))
        self._elsewhere = [
            s for s in plan.steps if any(x.for_clients for x in s.leaves)
        ]

    def run(self, env: dict[Var, Any], count: int) -> dict[Var, Any]:
        """Returns the outputs that the steps make from the atoms in `env`."""
        if jax.config.jax_disable_jit or not self.plan.steps:  # type: ignore[attr-defined]
            return self._run_around(self.plan.steps, env, count)
        if self._elsewhere:
            return self._run_around(self._elsewhere, env, count)
        if count == 0 and self._client_steps:  # There is nothing to trace them with.
            return self._run_around(self._client_steps, env, count)
        try:
            outputs, places = self._launch(env, count)
        except lowering.StepNotCompilableError as error:
            causes = error.causes
        else:
            return {
                var: per_client.DeviceData(x, places)
                if var.per_client
                else pytrees.to_host(x)
                for var, x in zip(self.plan.outputs, outputs, strict=True)
            }
        self._warn(causes)
        return self._run_around(causes, env, count)

    def prepare(
        self, env: dict[Var, Any], count: int
    ) -> tuple[executable.Executable, lowering.Inputs, Any]:
        """Returns the executable for a call, its inputs, and each client's slot."""
        mesh, largest = self._devices.mesh, self._largest_chunk(count)
        values = [executable.on_mesh(env[var], mesh) for var in self.plan.inputs]
        inputs, places = self._packer.pack(values, count, largest)
        key = largest, jax.default_matmul_precision.value, operands.layout(inputs, mesh)
        found = self._executables.get(key, lambda: self._compile(inputs, largest))
        if isinstance(found, dict):
            raise lowering.StepNotCompilableError(found)
        return found, inputs, places

    def _launch(self, env: dict[Var, Any], count: int) -> tuple[list[Any], Any]:
        """Returns the sealed outputs, and each client's slot."""
        values = [env[var] for var in self.plan.inputs]
        signature = self._repeats.signature(values, count)
        if repeat := self._repeats.find(signature):
            return repeat(values), repeat.places
        while True:
            try:
                program, inputs, places = self.prepare(env, count)
                outputs = program(inputs)
            except executable.ChunkTooLargeError as error:
                self._fitting = error.size // 2
                warnings.warn(
                    f"{error}, so this computation now runs {self._fitting}, which may "
                    "round otherwise. A `chunk_size` that fits saves this detour.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            else:
                self._repeats.note(signature, program, inputs, places, values)
                return outputs, places

    def _largest_chunk(self, count: int) -> int:
        """It depends on the call alone, as the bits of the result do on it."""
        devices = self._devices
        if self._fitting is not None:
            return self._fitting
        if devices.options.chunk_size is not None:
            each = columns.power_of_two(-(-count // devices.count))
            return min(devices.options.chunk_size, max(each, _SMALL_CHUNK))
        if (
            devices.options.on_cpu
            and count >= _CROWD * devices.count
            and not (devices.fuses_loops or self._packer.ordered)
        ):
            return _CPU_CHUNK
        return devices.options.largest_chunk

    def _compile(
        self, inputs: lowering.Inputs, largest: int
    ) -> executable.Executable | Causes:
        devices = self._devices.with_largest_chunk(largest)
        try:
            return executable.Executable(self.plan, devices, inputs)
        except lowering.StepNotCompilableError as error:
            return error.causes

    def _run_around(
        self, apart: Collection[Step], env: dict[Var, Any], count: int
    ) -> dict[Var, Any]:
        """Runs the steps in `apart` stepwise, and what lies between them compiled."""
        key, env = frozenset(apart), dict(env)
        for part in self._splits.get(key, lambda: self._split(key)):
            if isinstance(part, Runner):
                env |= part.run(env, count)
            else:
                env |= zip(part.outputs, stepwise.run(part, env, count), strict=True)
        return {var: env[var] for var in self.plan.outputs}

    def _split(self, apart: Collection[Step]) -> list["Runner | Step"]:
        return [
            Runner(part, self._devices, self._warn) if isinstance(part, Plan) else part
            for part in stages.around(self.plan, apart)
        ]
