"""`tff_xla.explain`: prepares a call as a context would, and does not run it."""

import itertools
from collections.abc import Iterator

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.compiler import lowering
from tff_xla._src.compiler.planning import stages
from tff_xla._src.compiler.planning.plan import Var
from tff_xla._src.entry_points.explain import report
from tff_xla._src.entry_points.explain.report import Block, Explanation, plural
from tff_xla._src.runtime.client_data import arguments, per_client
from tff_xla._src.runtime.contexts import dry_run
from tff_xla._src.runtime.devices import kernel_check
from tff_xla._src.runtime.devices.meshes import Devices
from tff_xla._src.runtime.execution import xla_options
from tff_xla._src.runtime.execution.plan_runner import Runner
from tff_xla._src.runtime.execution.stepwise import Env
from tff_xla._src.values import sequences, structures

_GUESS = 4  # For each size that only the data would tell.


def explain(
    computation: fl.Computation, /, *args: object, **kwargs: object
) -> Explanation:
    """Tells what a call would run in the current context, without running it.

    It compiles the call, so a real call with such arguments then starts at once.

    Args:
        computation: The computation to explain.
        *args: Its arguments. Without any, all the clients' data are assumed to have
            one shape, and the report leaves out what the data decide.
        **kwargs: Its arguments by name.

    Returns:
        A report that prints as text, and shows as a picture in a notebook: the stages,
        the collectives, what is not compiled and why, the memory, and the compiler
        passes that changed the program. Its attribute `passes` counts the compiled
        passes over the clients, `not_compiled` lists the parts that run stepwise, and
        `memory` is XLA's estimate of the bytes on each device, or `None` without
        arguments.

    Examples:
        >>> @fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
        ... def summarise(x):
        ...     return fl.federated_mean(x), fl.federated_max(x)
        >>> report = tff_xla.explain(summarise, [1.0, 2.0])
        >>> report.passes, report.not_compiled
        (1, [])
    """
    dry_run.require_computation(computation, "explain")
    context = dry_run.context()
    if args or kwargs:
        computation, argument = dry_run.capture(computation, args, kwargs)
        program = context.program(computation, argument)
        parameter = program.signature.parameter
        values, count = arguments.flatten_argument(argument, parameter)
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

    def __init__(self, devices: Devices, env: Env, count: int, given: bool) -> None:
        """`given` tells whether `env` holds the arguments of a real call."""
        self._devices, self._env, self._count, self._given = devices, env, count, given
        self._programs, self._guessed, self._untraced = 0, False, False
        self._changed: set[str] = set()  # The compiler passes that changed a part.
        self.memory: list[tuple[int, int, int]] = []  # Arguments, results and scratch.

    def examine(self, runner: Runner) -> Iterator[Block]:
        """Yields a block for each part of a plan, in the order in which they run."""
        if not runner.plan.steps:
            return
        try:
            chunks = self._compile(runner)
        except lowering.StepNotCompilableError as error:
            for part in runner.split(error.causes):
                if isinstance(part, Runner):
                    yield from self.examine(part)
                else:
                    yield report.of_stepwise(part, error.causes[part])
            return
        for index, stage in enumerate(stages.into_stages(runner.plan)):
            chunk = chunks.get(index) if self._given else None
            pace = f", {chunk} at a time on each device" if chunk else ""
            yield from report.of_stage(stage, self._devices.count, pace)

    def _compile(self, runner: Runner) -> dict[int, int]:
        """Returns the chunk size of each pass."""
        plan, count = runner.plan, self._count
        if causes := runner.untraceable(count):
            raise lowering.StepNotCompilableError(causes)
        guesses = {v: _stand_in(v, count) for v in plan.inputs if v not in self._env}
        if guesses:  # The context keeps only what a real call could use.
            runner, self._guessed = Runner(plan, self._devices, None), True
        try:
            executable = runner.prepare(self._env | guesses, count).program
        except lowering.StepNotCompilableError:
            raise
        except Exception:
            if not guesses:
                raise
            self._programs, self._untraced = self._programs + 1, True
            return {}
        self._changed |= executable.lowered.pipeline.changed
        self._programs += len(executable.programs)
        for use in filter(None, (p.memory_analysis() for p in executable.programs)):
            sizes = use.argument_size_in_bytes, use.output_size_in_bytes
            self.memory.append((*sizes, use.temp_size_in_bytes))
        return {i: each.chunk_size for i, each in executable.lowered.passes.items()}

    def summary(self, found: list[Block]) -> Block:
        kinds, mesh = [block.kind for block in found], self._devices.mesh
        passes = plural(kinds.count("clients"), "pass", "es")
        parts = [plural(self._programs, "XLA program"), f"{passes} over the clients"]
        if stepwise := kinds.count("stepwise"):
            parts.append(f"{plural(stepwise, 'step')} not compiled")
        platform = mesh.devices.flat[0].platform.upper()
        who = f"{plural(self._count, 'client')} " if self._given and self._count else ""
        lines = [f"{who}on {plural(mesh.size, f'{platform} device')}"]
        if self._given and self.memory:
            largest = max(self.memory, key=sum)
            total, *sizes = map(report.size, (sum(largest), *largest))
            detail = "arguments {}, results {}, scratch {}".format(*sizes)
            lines += [f"memory on each device, as XLA estimates it: {total}", detail]
        names = [each.name for each in self._devices.options.passes]
        if changed := [name for name in names if name in self._changed]:
            lines.append(f"compiler passes that changed it: {', '.join(changed)}")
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
        if self._devices.options.on_cpu and not self._devices.options.kernels:
            lines.append(kernel_check.status().text)
        return Block("summary", ", ".join(parts), lines)


def _stand_in(var: Var, count: int) -> per_client.PlanValue:
    """Returns zeros in place of a value that is not known."""

    def value(type_spec: fl.Type) -> sequences.FlatValue:
        if isinstance(type_spec, fl.SequenceType):
            element = tuple(map(value, structures.flat_types(type_spec.element)))
            return sequences.Listed(itertools.repeat(element, _GUESS))
        shape = [_GUESS if size is None else size for size in type_spec.shape or ()]
        dtype = structures.dtype_of(type_spec)
        if dtype.kind == "O":
            return np.full(shape, b"", dtype)
        return np.zeros(shape, dtype)

    one = value(var.type)
    return per_client.HostData.of(var.type, [one] * count) if var.per_client else one
