"""Runs a plan: compiled, and stepwise only where it must."""

import functools
import warnings
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax

from tff_xla._src.base import caches, tracebacks
from tff_xla._src.base.types import PyTree
from tff_xla._src.compiler import lowering
from tff_xla._src.compiler.lowering import chunks
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning import stages
from tff_xla._src.compiler.planning.plan import Plan, Step
from tff_xla._src.runtime.client_data import pending, per_client
from tff_xla._src.runtime.client_data.per_client import DeviceData
from tff_xla._src.runtime.devices import meshes
from tff_xla._src.runtime.execution import executable, fast_path, operands, stepwise
from tff_xla._src.runtime.execution.executable import Executable, Prepared
from tff_xla._src.runtime.execution.stepwise import Env
from tff_xla._src.runtime.packing import packer, stack_sizes
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import pytrees

_EXECUTABLES = 16  # For each plan.

Causes = dict[Step, str]  # The steps that are not compiled, and why.
Warn = Callable[[Causes], None]


class Runner:
    """Holds the executables of one plan."""

    def __init__(self, plan: Plan, devices: meshes.Devices, warn: Warn | None) -> None:
        made = plans.makers(plan.steps)
        # What only passes through, such as strings, never enters the program.
        outputs = tuple(dict.fromkeys(var for var in plan.outputs if var in made))
        self.plan = Plan(plans.free_vars(plan.steps), plan.steps, outputs)
        self._devices, self._warn = devices, warn
        self._packer = packer.Packer(self.plan, devices)
        self._executables = caches.LRUCache[Executable | Causes](_EXECUTABLES)
        # For the layouts with padded stacks; a string says why one does not serve.
        self._padded = caches.LRUCache[Executable | str](_EXECUTABLES)
        self._exact_sizes: set[int] = set()
        self._last = fast_path.LastCall(devices.mesh)
        self._fitting: int | None = None  # The largest chunk, once one did not fit.
        self._splits = caches.LRUCache[list["Runner | Step"]](_EXECUTABLES)
        remote = (s for s in plan.steps if any(c.is_remote for c in s.local_comps))
        self._remote = dict.fromkeys(remote, "it runs in another process")

    def run(self, env: Env, count: int) -> Env:
        """Returns the outputs that the steps make from the values in `env`."""
        if (causes := self.untraceable(count)) or not self.plan.steps:
            return self._run_around(causes, env, count)
        try:
            outputs, places = self._launch(self._read(env), count)
        except lowering.StepNotCompilableError as error:
            causes = error.causes
        else:
            return {
                var: DeviceData(x, places) if var.per_client else pytrees.to_host(x)
                for var, x in zip(self.plan.outputs, outputs, strict=True)
            }
        if self._warn:
            self._warn(causes)
        return self._run_around(causes, env, count)

    def all_values(self, env: Env, count: int) -> Env:
        """Returns `env` and all that the steps make, from a program that keeps it."""
        made = tuple(plans.makers(self.plan.steps))
        plan = Plan(self.plan.inputs, self.plan.steps, made)
        return env | Runner(plan, self._devices, None).run(env, count)

    def untraceable(self, count: int) -> Causes:
        """Returns the steps that run stepwise whatever they do, with no warning."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return dict.fromkeys(self.plan.steps, "`jax.disable_jit` is on")
        if self._remote or count:
            return self._remote
        steps = filter(plans.involves_clients, self.plan.steps)
        return dict.fromkeys(steps, "there are no clients")  # To trace them with.

    def prepare(self, env: Env, count: int) -> Prepared:
        """Packs a call, and compiles the plan for its layout if that is new."""
        devices, mesh = self._devices, self._devices.mesh
        largest = self._fitting or chunks.largest(
            devices.options, count, devices.fuses_loops, self._packer.ordered
        )
        values = [executable.on_mesh(env[var], mesh) for var in self.plan.inputs]
        inputs, places = self._packer.pack(values, count, largest)

        def key(inputs: lowering.Inputs) -> Hashable:
            precision = jax.default_matmul_precision.value
            return largest, precision, operands.layout(inputs, mesh)

        def compiled(inputs: lowering.Inputs) -> Executable:
            return Executable(self.plan, devices.with_largest_chunk(largest), inputs)

        def attempt(padded: lowering.Inputs) -> Executable | str:
            try:
                return compiled(padded)
            except chunks.TooLargeError:
                raise
            except Exception as error:  # If the size is not to blame, it comes again.
                return str(error).partition("\n")[0] + tracebacks.line_of(error)

        def make() -> Executable | Causes:
            try:
                return compiled(inputs)
            except lowering.StepNotCompilableError as error:
                return error.causes  # So that the next call does not trace it again.

        cause: Executable | str | None = None
        for size in stack_sizes.choices(count) if self._packer.stacks else ():
            padded = inputs._replace(slot_table=inputs.slot_table.padded(size))
            cause = self._padded.get(key(padded), functools.partial(attempt, padded))
            if isinstance(cause, Executable):
                return Prepared(cause, padded, places)
        if isinstance(found := self._executables.get(key(inputs), make), dict):
            raise lowering.StepNotCompilableError(found)
        if isinstance(cause, str):
            stack_sizes.note_exact(self._exact_sizes, count, cause)
        return Prepared(found, inputs, places)

    def _read(self, env: Env) -> Env:
        """Returns the inputs, with those pending read unless they hold strings."""
        unread = [v for v in self.plan.inputs if isinstance(env[v], pending.Pending)]
        text = {v for v in unread if v.per_client and structures.has_text(v.type)}
        if text:
            steps = (step for step in self.plan.steps if text.intersection(step.inputs))
            causes = dict.fromkeys(steps, per_client.TAKES_STRINGS)
            raise lowering.StepNotCompilableError(causes)
        return env | {var: pending.read(env[var]) for var in unread} if unread else env

    def _launch(self, env: Env, count: int) -> tuple[list[PyTree], Any]:
        """Returns the outputs, and each client's slot."""
        values = [env[var] for var in self.plan.inputs]
        signature = self._last.signature(values, count)
        if repeat := self._last.find(signature):
            return repeat(values), repeat.places
        while True:
            try:
                call = self.prepare(env, count)
                outputs = call.program(call.inputs)
            except chunks.TooLargeError as error:
                self._fitting = error.smaller
                warnings.warn(
                    f"{error}, so this computation now runs {self._fitting}, which may "
                    "round otherwise. A `chunk_size` that fits saves this detour.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            else:
                self._last.note(signature, call, values)
                return outputs, call.places

    def _run_around(self, apart: Collection[Step], env: Env, count: int) -> Env:
        """Runs the steps in `apart` stepwise, and what lies between them compiled."""
        key, env = frozenset(apart), dict(env)
        for part in self._splits.get(key, lambda: self.split(key)):
            if isinstance(part, Runner):
                env |= part.run(env, count)
            else:
                env |= zip(part.outputs, stepwise.run(part, env, count), strict=True)
        return {var: env[var] for var in self.plan.outputs}

    def split(self, apart: Collection[Step]) -> list["Runner | Step"]:
        """Lists the steps in `apart`, with a new runner for each part between them."""
        return [
            Runner(part, self._devices, self._warn) if isinstance(part, Plan) else part
            for part in stages.around(self.plan, apart)
        ]
