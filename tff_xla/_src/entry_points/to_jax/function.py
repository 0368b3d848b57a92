"""`tff_xla.to_jax`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np
from jax.sharding import Mesh

from tff_xla._src.base import caches, compat, errors, jaxprs
from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler import lowering
from tff_xla._src.compiler.lowering.program_primitive import Defined, Home
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.entry_points.to_jax import dtypes, runtime_check, traced_plan
from tff_xla._src.entry_points.to_jax.traced_arguments import TracedReader
from tff_xla._src.runtime.contexts import dry_run
from tff_xla._src.runtime.devices import meshes
from tff_xla._src.runtime.execution import executable, invocation
from tff_xla._src.runtime.packing import packer
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import pytrees

_LAYOUTS = 16  # For each computation in each context.
_kept = caches.ByOwner[caches.LRUCache["_Traced"]](math.inf)  # By program.


def to_jax(
    computation: fl.Computation, *, mesh: Mesh | None = None, takes_key: bool = False
) -> Callable[..., PyTree]:
    """Returns a computation as a JAX function, for `jit`, `grad`, `vmap` and `scan`.

    Args:
        computation: A computation of which every part can be compiled.
        mesh: The devices. By default, those of the context in which the function is
            called or traced; without a context, one device.
        takes_key: Whether the function's first argument is a PRNG key. Under a trace,
            a computation needs it if it draws new random numbers in each call.

    Returns:
        A function that takes what the computation takes, with or without tracers, and
        also the result of `pack`. A value at the clients comes back with a leading
        client axis.

    Examples:
        >>> @fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
        ... def mean(x):
        ...     return fl.federated_mean(x)
        >>> print(jax.grad(tff_xla.to_jax(mean))(np.ones(4, np.float32)))
        [0.25 0.25 0.25 0.25]
    """
    dry_run.require_computation(computation, "to_jax")

    def unkeyed(*args: object, **kwargs: object) -> PyTree:
        with _noting_version():
            return _call(mesh, None, *dry_run.capture(computation, args, kwargs))

    def keyed(key: jax.Array, /, *args: object, **kwargs: object) -> PyTree:
        entropy = jax.random.bits(key, (6,), np.uint32)
        with _noting_version():
            return _call(mesh, entropy, *dry_run.capture(computation, args, kwargs))

    function = keyed if takes_key else unkeyed
    function.__name__ = function.__qualname__ = "computation"
    return function


@contextlib.contextmanager
def _noting_version() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        compat.note_version(error)
        raise


def _call(
    mesh: Mesh | None, entropy: Array | None, comp: fl.Computation, argument: object
) -> PyTree:
    context, signature = dry_run.context(mesh), comp.type_signature
    source = context.program(comp, argument, differentiable=True)
    options = context.devices.options
    if options.mesh.is_multi_process:
        raise NotImplementedError("`to_jax` runs on one host; give it a local `mesh`.")
    plan, reader = source.runner.plan, TracedReader()
    with structures.inside("argument"):
        reader.read(argument, signature.parameter)
    count = context.default_num_clients if reader.count is None else reader.count
    if not count and any(map(plans.involves_clients, plan.steps)):
        raise ValueError(
            "`to_jax` needs at least one client. Pass a value for each, or set the "
            "context's `default_num_clients`."
        )
    values = _flat_values(source.plan, reader)
    # The last operand is the entropy. It is filled in only if the program reads it.
    flat, tree = jax.tree.flatten((list(values.values()), np.zeros(6, np.uint32)))

    def make() -> _Traced:
        outputs = traced_plan.outputs(source.plan, signature.result)
        code = traced_plan.Program(plan, list(values), outputs, count, options)
        return _Traced(code, tree, flat, context.devices)

    layout = tree, count, jax.enable_x64.value, *((x.shape, x.dtype) for x in flat)
    traced = _kept.get(source, lambda: caches.LRUCache(_LAYOUTS)).get(layout, make)
    if traced.drawing:
        flat[-1] = _next_entropy(source, count) if entropy is None else entropy
    results, code = traced.function(*map(_unsharded, flat))
    if traced.drawing and entropy is None and dtypes.is_traced(results):
        raise TypeError(
            f"{traced.drawing[0]} draws new random numbers or reads the clock in each "
            "call, and a trace would repeat them for ever. Use `to_jax(computation, "
            "takes_key=True)`, and pass a new PRNG key first in each call."
        )
    if code is not None:
        results = runtime_check.guarded(results, code, traced.check, options.mesh)
    return _built(iter(results), signature.result)


def _next_entropy(program: invocation.Program, count: int) -> Array:
    with program.tally.call(count):
        return packer.entropy()


def _flat_values(plan: plans.Plan, reader: TracedReader) -> dict[plans.Var, PyTree]:
    """Packs the inputs that are read."""
    values, used = {}, set(plans.free_vars(plan.steps, plan.outputs))
    for index, var in enumerate(plan.inputs):
        try:
            if var in used:
                values[var] = reader.flat_value(index)
        except errors.NotCompilableError as error:
            raise _refusal(f"its argument of type {var.type}", str(error)) from None
    return values


def _unsharded(array: Any) -> Any:
    """Drops explicit sharding from a type; JAX restores it for a gradient."""
    if not isinstance(array, jax.core.Tracer):
        return array
    if not any((sharding := jax.typeof(array).sharding).spec):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(sharding.mesh, jax.P()))


def _refusal(part: str, cause: str) -> Exception:
    return NotImplementedError(
        f"`to_jax` needs all of a computation compiled, but {part} is not: {cause}. "
        "Call the computation itself, which runs that part stepwise."
    )


class _Traced:
    """The program for one layout of the arguments. Derivatives lower it again."""

    def __init__(
        self,
        program: traced_plan.Program,
        tree: jax.tree_util.PyTreeDef,
        args: Sequence[Array],
        devices: meshes.Devices,
    ) -> None:
        self._program, self._tree, self._devices = program, tree, devices
        self._home = Home(devices.mesh.abstract_mesh, self._launch)
        self._shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
        self.drawing: list[str] = []  # The steps that read the entropy.
        self._trace = functools.cache(self._lower)
        value, self.check = self._trace(False)
        if self.drawing:  # The value and its derivative must draw the same numbers.
            value, self.check = self._trace(True)
        self.function = Defined(value, self._smooth, _finish, self._home)
        if program.options.calls_kernels and not self.drawing:
            self.function.without_kernels = functools.cache(self._without_kernels)

    def _without_kernels(self) -> Defined:
        """Returns the form for `vmap` and export, which our kernels do not support."""
        value, _ = self._trace(False, kernels=False)
        return Defined(value, self._smooth, _finish, self._home)

    def _lower(
        self, smooth: bool, kernels: bool = True
    ) -> tuple[Callable[..., PyTree], runtime_check.Check]:
        """Traces the program. If `smooth`, JAX can differentiate the result."""
        options = self._program.options
        kernels = kernels and options.kernels
        options = dataclasses.replace(options, differentiable=smooth, kernels=kernels)
        program = dataclasses.replace(self._program, options=options)
        drawing = None if smooth else self.drawing
        lowered = lowering.Lowered(program.plan, options, drawing)
        try:
            with self._home.entered():
                traced, consts = jaxprs.trace(
                    lambda *args: program(lowered, *self._tree.unflatten(args)),
                    *self._shapes,
                )
        except lowering.StepNotCompilableError as error:
            step, cause = next(iter(error.causes.items()))
            raise _refusal(step.name, cause) from None
        return functools.partial(traced, consts), lowered.check

    def _smooth(self, _: None, *args: Array) -> list[Array]:
        eqns = jaxprs.walk(self.function.trace(args)[0])
        if any(eqn.primitive.name == "io_callback" for eqn in eqns):
            raise NotImplementedError(
                "A derivative runs the local computations again, so they cannot have "
                "an `io_callback` or an ordered print. Remove it, or drop the order."
            )
        with _noting_version():  # JAX may ask for this after the call has returned.
            return jax.tree.leaves(self._trace(True)[0](*args))

    def _launch(self, compiled: Callable[..., PyTree], *args: Array) -> PyTree:
        """Takes arrays from any device, and returns them on the caller's own mesh."""
        mesh, given = self._devices.mesh, self._devices.given_mesh
        with meshes.exclusive(mesh), jax.set_mesh(None):
            results = compiled(*(executable.on_mesh(x, mesh) for x in args))
            if given == mesh:
                return results
            return jax.device_put(results, jax.NamedSharding(given, jax.P()))


def _finish(derivative: Callable[..., PyTree], *args: Array) -> PyTree:
    return derivative(None, *args)


def _built(results: Iterator[PyTree], type_spec: fl.Type) -> PyTree:
    def make(part: fl.Type) -> PyTree:
        if isinstance(part, fl.FederatedType):
            return structures.build(part.member, make)
        result = next(results)
        return result.value.copy()[()] if isinstance(result, pytrees.Static) else result

    return structures.build(type_spec, make)
