"""`tff_xla.to_jax`."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import caches, errors, jaxprs, lowering, structures
from tff_xla._src.compiler import plan as plans
from tff_xla._src.contexts import dry_run
from tff_xla._src.devices import meshes
from tff_xla._src.execution import executable
from tff_xla._src.lowering import program_primitive
from tff_xla._src.packing import packer
from tff_xla._src.sequences import pytrees
from tff_xla._src.to_jax import dtypes, runtime_check, traced_arguments, traced_plan

_LAYOUTS = 16  # For each computation in each context.
_kept: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def to_jax(
    computation: Any, *, mesh: jax.sharding.Mesh | None = None, takes_key: bool = False
) -> Callable[..., Any]:
    """Returns a computation as a JAX function, for `jit`, `grad`, `vmap` and `scan`.

    It takes what the computation takes, with or without tracers, and the result of
    `pack`. A value at the clients comes back with a leading client axis.

    Args:
        computation: A computation of which every part can be compiled.
        mesh: The devices. By default, those of the context in which the function is
            called or traced; without a context, one device.
        takes_key: Whether the function's first argument is a PRNG key. Under a trace,
            a computation needs it for unseeded random numbers.

    >>> @fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
    ... def mean(x):
    ...     return fl.federated_mean(x)
    >>> print(jax.grad(to_jax(mean))(np.ones(4, np.float32)))
    [0.25 0.25 0.25 0.25]
    """
    dry_run.require_computation(computation, "to_jax")

    def unkeyed(*args: Any, **kwargs: Any) -> Any:
        return _call(mesh, None, *dry_run.capture(computation, args, kwargs))

    def keyed(key: jax.Array, /, *args: Any, **kwargs: Any) -> Any:
        entropy = jax.random.bits(key, (4,), np.uint32)
        return _call(mesh, entropy, *dry_run.capture(computation, args, kwargs))

    function: Any = keyed if takes_key else unkeyed
    function.__name__ = function.__qualname__ = "computation"
    return function


def _call(mesh: Any, entropy: Any, computation: Any, argument: Any) -> Any:
    context, signature = dry_run.context(mesh), computation.type_signature
    source, options = context.program(computation, argument), context.devices.options
    if options.mesh.is_multi_process:
        raise NotImplementedError("`to_jax` runs on one host; give it a local `mesh`.")
    plan, reader = source.runner.plan, traced_arguments.Reader()
    if signature.parameter is not None:
        with structures.inside("argument"):
            reader.read(argument, signature.parameter)
    count = context.default_num_clients if reader.count is None else reader.count
    if not count and any(map(plans.involves_clients, plan.steps)):
        raise ValueError(
            "`to_jax` needs at least one client. Pass a value for each, or set the "
            "context's `default_num_clients`."
        )
    values = _flat_values(source.plan, reader.flat_values)
    flat, tree = jax.tree.flatten((list(values.values()), np.zeros(4, np.uint32)))

    def make() -> _Whole:
        outputs = traced_plan.outputs(source.plan, signature.result)
        code = traced_plan.Program(plan, list(values), outputs, count, options)
        return _Whole(code, tree, flat, context.devices)

    layout = tree, count, jax.enable_x64.value, *((x.shape, x.dtype) for x in flat)
    whole = _kept.setdefault(source, caches.LRUCache(_LAYOUTS)).get(layout, make)
    if whole.drawing:
        flat[-1] = packer.entropy()[:4] if entropy is None else entropy
    results, code = whole.function(*map(_unsharded, flat))
    if whole.drawing and entropy is None and dtypes.is_traced(results):
        raise TypeError(
            f"{whole.drawing[0]} draws unseeded random numbers or reads the clock, "
            "and a trace would repeat them for ever. Use `to_jax(computation, "
            "takes_key=True)`, and pass a new PRNG key first in each call."
        )
    if code is not None:
        results = runtime_check.guarded(results, code, whole.check, options.mesh)
    return _built(iter(results), signature.result)


def _flat_values(plan: plans.Plan, makers: Sequence[Any]) -> dict[plans.Var, Any]:
    """Packs the inputs that are read."""
    values, used = {}, set(plans.free_vars(plan.steps, plan.outputs))
    for var, make in zip(plan.inputs, makers, strict=True):
        try:
            if var in used:
                values[var] = make()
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


class _Whole:
    """The program for one layout. Its derivatives come from a second lowering."""

    def __init__(
        self,
        whole: traced_plan.Program,
        tree: Any,
        args: Sequence[Any],
        where: meshes.Devices,
    ) -> None:
        self._program, self._tree, self._devices = whole, tree, where
        self._home = program_primitive.Home(where.mesh.abstract_mesh, self._launch)
        self._shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
        self.drawing: list[str] = []
        self._trace = functools.cache(self._lower)
        value, self.check = self._trace(False)
        if self.drawing:  # Each lowering draws its own numbers, so one must serve both.
            value, self.check = self._trace(True)
        self.function = program_primitive.Defined(
            value, self._smooth, _finish, self._home
        )

    def _lower(
        self, differentiable: bool
    ) -> tuple[Callable[..., Any], runtime_check.Check]:
        options = dataclasses.replace(
            self._program.options, differentiable=differentiable
        )
        whole = dataclasses.replace(self._program, options=options)
        drawing = None if differentiable else self.drawing
        lowered = lowering.Lowered(whole.plan, options, drawing)
        try:
            with self._home.entered():
                traced, consts = jaxprs.trace(
                    lambda *args: whole(lowered, *self._tree.unflatten(args)),
                    *self._shapes,
                )
        except lowering.StepNotCompilableError as error:
            step, cause = next(iter(error.causes.items()))
            raise _refusal(step.name, cause) from None
        return functools.partial(traced, consts), lowered.check

    def _smooth(self, _: None, *args: Any) -> list[Any]:
        eqns = jaxprs.walk(self.function.trace(args)[0])
        if any(eqn.primitive.name == "io_callback" for eqn in eqns):
            raise NotImplementedError(
                "A derivative runs the leaves again, so they cannot have an "
                "`io_callback` or an ordered print. Remove it, or drop the order."
            )
        return jax.tree.leaves(self._trace(True)[0](*args))

    def _launch(self, compiled: Callable[..., Any], *args: Any) -> list[Any]:
        """Takes arrays from any device, and returns them on the caller's own mesh."""
        mesh, given = self._devices.mesh, self._devices.given_mesh
        with meshes.exclusive(mesh), jax.set_mesh(None):
            results = compiled(*(executable.on_mesh(x, mesh) for x in args))
            if given == mesh:
                return results
            return jax.device_put(results, jax.NamedSharding(given, jax.P()))


def _finish(derivative: Callable[..., Any], *args: Any) -> Any:
    return derivative(None, *args)


def _built(results: Any, type_spec: fl.Type) -> Any:
    def make(part: fl.Type) -> Any:
        if isinstance(part, fl.FederatedType):
            return structures.build(part.member, make)
        result = next(results)
        return result.value.copy()[()] if isinstance(result, pytrees.Static) else result

    return structures.build(type_spec, make)
