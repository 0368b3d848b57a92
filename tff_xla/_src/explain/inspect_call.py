"""`tff_xla.explain`: prepares a call as the runtime would, and stops short of it."""

import itertools
from collections.abc import Iterator
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import lowering, sequences, structures
from tff_xla._src.client_data import arguments, per_client
from tff_xla._src.compiler import plan as plans
from tff_xla._src.compiler import stages
from tff_xla._src.compiler.plan import Plan, Var
from tff_xla._src.contexts import dry_run
from tff_xla._src.devices import meshes
from tff_xla._src.execution import plan_runner, xla_options
from tff_xla._src.explain import report
from tff_xla._src.explain.report import Block, Explanation

_GUESS = 4  # For each size that only the data would tell.


def explain(computation: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Tells what `computation(*args)` would run in this context, without running it.

    The result prints as text, and shows as a picture in a notebook: the stages, the
    collectives, what is not compiled and why, and the memory. Without arguments it
    assumes that all the clients' data have one shape, and leaves out what they decide.

    >>> @fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
    ... def summarise(x):
    ...     return fl.federated_mean(x), fl.federated_max(x)
    >>> explain(summarise).passes
    1
    """
    dry_run.require_computation(computation, "explain")
    context = dry_run.context()
    if args or kwargs:
        computation, argument = dry_run.capture(computation, args, kwargs)
        program = context.program(computation, argument)
        values, count = arguments.flatten_argument(
            argument, program.signature.parameter
        )
        env = dict(zip(program.plan.inputs, values, strict=True))
    elif isinstance(computation, fl.framework.ConcreteComputation):
        program, env, count = context.program(computation), {}, None
    else:
        raise TypeError("A computation without types needs arguments to be explained.")
    given = len(env) == len(program.plan.inputs)
    count = context.default_num_clients if count is None else count
    count = count if given else _GUESS * context.devices.count
    examiner, mesh = _Examiner(context.devices, env, count, given), context.devices.mesh
    with jax.enable_x64(True), jax.set_mesh(mesh if len(mesh.shape) > 1 else None):
        found = list(examiner.examine(program.runner))
    memory = max(map(sum, examiner.memory)) if given and examiner.memory else None
    return Explanation([examiner.summary(found), *found], memory)


class _Examiner:
    """Compiles each part, with stand-ins for the values that it does not have."""

    def __init__(
        self, devices: meshes.Devices, env: dict[Var, Any], count: int, given: bool
    ) -> None:
        self._devices, self._env, self._count, self._given = devices, env, count, given
        self._programs, self._guessed, self._untraced = 0, False, False
        self.memory: list[tuple[int, int, int]] = []

    def examine(self, part: plan_runner.Runner) -> Iterator[Block]:
        plan = part.plan
        if not plan.steps:
            return
        try:
            chunks = self._compile(part)
        except lowering.StepNotCompilableError as error:
            for piece in stages.around(plan, error.causes):
                if isinstance(piece, Plan):
                    yield from self.examine(self._runner(piece))
                else:
                    yield report.of_stepwise(piece, error.causes[piece])
            return
        for index, stage in enumerate(stages.into_stages(plan)):
            chunk = chunks.get(index) if self._given else None
            pace = f", {chunk} at a time on each device" if chunk else ""
            yield from report.of_stage(stage, self._devices.count, pace)

    def _runner(self, plan: Plan) -> plan_runner.Runner:
        return plan_runner.Runner(plan, self._devices, warn=lambda causes: None)

    def _compile(self, part: plan_runner.Runner) -> dict[int, int]:
        """Returns the chunk size of each pass."""
        plan, count = part.plan, self._count
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            causes = dict.fromkeys(plan.steps, "`jax.disable_jit` is on")
            raise lowering.StepNotCompilableError(causes)
        if not count and (steps := list(filter(plans.involves_clients, plan.steps))):
            causes = dict.fromkeys(steps, "there are no clients")
            raise lowering.StepNotCompilableError(causes)
        guesses = {v: _stand_in(v, count) for v in plan.inputs if v not in self._env}
        if guesses:  # The context keeps only what a real call could use.
            part, self._guessed = self._runner(plan), True
        try:
            executable = part.prepare(self._env | guesses, count)[0]
        except lowering.StepNotCompilableError:
            raise
        except Exception:
            if not guesses:
                raise
            self._programs, self._untraced = self._programs + 1, True
            return {}
        self._programs += len(executable.programs)
        for use in filter(None, (p.memory_analysis() for p in executable.programs)):
            sizes = use.argument_size_in_bytes, use.output_size_in_bytes
            self.memory.append((*sizes, use.temp_size_in_bytes))
        return {i: each.chunk_size for i, each in executable.lowered.passes.items()}

    def summary(self, found: list[Block]) -> Block:
        kinds, mesh = [block.kind for block in found], self._devices.mesh
        parts = [
            report.plural(self._programs, "XLA program"),
            report.plural(kinds.count("clients"), "pass", "es") + " over the clients",
        ]
        if stepwise := kinds.count("stepwise"):
            parts.append(f"{report.plural(stepwise, 'step')} not compiled")
        where = report.plural(
            mesh.size, f"{mesh.devices.flat[0].platform.upper()} device"
        )
        if self._given and self._count:
            lines = [f"{report.plural(self._count, 'client')} on {where}"]
        else:
            lines = [f"on {where}"]
        if self._given and self.memory:
            largest = max(self.memory, key=sum)
            total, *sizes = map(report.size, (sum(largest), *largest))
            detail = "arguments {}, results {}, scratch {}".format(*sizes)
            lines += [f"memory on each device, as XLA estimates it: {total}", detail]
        if not self._given:
            lines.append(
                "Without arguments, all the data are taken to have one shape. Pass "
                "them to see the memory, the chunks, and what uneven sizes change."
            )
        elif self._guessed:
            lines.append("Sizes that come out of a stepwise part are guessed.")
        if self._untraced:
            lines.append("A part failed on guessed values, so it may not compile.")
        lines += filter(None, [xla_options.untuned(self._devices)])
        return Block("summary", ", ".join(parts), lines)


def _stand_in(var: Var, count: int) -> Any:
    def value(type_spec: fl.Type) -> Any:
        if isinstance(type_spec, fl.SequenceType):
            element = tuple(map(value, structures.flat_types(type_spec.element)))
            return sequences.Listed(itertools.repeat(element, _GUESS))
        shape = [_GUESS if size is None else size for size in type_spec.shape or ()]
        dtype = structures.dtype_of(type_spec)
        return (
            np.full(shape, b"", dtype) if dtype.kind == "O" else np.zeros(shape, dtype)
        )

    one = value(var.type)
    return per_client.HostData.of(var.type, [one] * count) if var.per_client else one
