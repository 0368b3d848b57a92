"""Collects the steps of a plan while a computation is evaluated.

The evaluation is symbolic. In place of each tensor or sequence it has a `Var`, and in
place of a struct a tuple, so a placed struct and a struct of placed values look alike.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import federated_language as fl
import jax

from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler.planning import pipelines
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.plan import Call, Reduce, ReduceKind, Step, Var
from tff_xla._src.compiler.planning.stack_intrinsic import stacked_type
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values.sequences import FlatValue

Value = PyTree  # Nested tuples, whose leaves are `Var`s and `Function`s.
Function = Callable[[Value], Value]
Code = Callable[..., Sequence[FlatValue]]  # JAX code, from flat values to flat values.


def variables(type_spec: fl.Type | None, per_client: bool = False) -> Value:
    """Returns a value of this type, made of new variables."""
    if type_spec is None:
        return None
    if isinstance(type_spec, fl.FederatedType):
        return variables(type_spec.member, not type_spec.all_equal)
    if isinstance(type_spec, fl.StructType):
        return tuple(variables(field, per_client) for field in type_spec)
    if not isinstance(type_spec, fl.TensorType | fl.SequenceType):
        raise NotImplementedError(
            f"A value of type {type_spec} cannot be passed in or out. Refer to it "
            "inside a `federated_computation` that takes and returns data, and call "
            "that."
        )
    return Var(type_spec, per_client)


def flat(value: Value) -> tuple[Var, ...]:
    """Lists the variables of a value."""
    values = tuple(jax.tree.leaves(value))
    if not all(isinstance(var, Var) for var in values):
        raise NotImplementedError(
            "A function cannot be a result or a client's value. Call it inside the "
            "`federated_computation`."
        )
    return values


def like(value: Value, values: Sequence[Var]) -> Value:
    """Nests `values` in tuples like those of `value`."""
    return jax.tree.unflatten(jax.tree.structure(value), values)


def types_of(values: Sequence[Var]) -> fl.StructType:
    """Returns the flat struct of the variables' types."""
    return fl.StructType([var.type for var in values])


class Builder:
    """The steps so far, and where the code that is being evaluated runs."""

    def __init__(self, join_from: float = math.inf) -> None:
        self.join_from = join_from  # How many small tensors `joining` takes at least.
        self.steps: list[Step] = []
        self._at_clients = False

    @contextlib.contextmanager
    def _within(self, steps: list[Step], at_clients: bool) -> Iterator[None]:
        saved = self.steps, self._at_clients
        self.steps, self._at_clients = steps, at_clients
        try:
            yield
        finally:
            self.steps, self._at_clients = saved

    def at_clients(self, fn: Function, argument: Value) -> Value:
        """Returns `fn(argument)`, evaluated on each client."""
        with self._within(self.steps, True):
            return fn(argument)

    def call(self, local_comp: LocalComputation, argument: Value) -> Value:
        """Adds a call of `local_comp`, which may give each client another answer."""
        return self._call(local_comp, flat(argument), self._at_clients)

    def apply(self, name: str, code: Code, argument: Value, result: fl.Type) -> Value:
        """Adds a call of `code`, which takes the flat values of `argument`.

        It must depend on nothing else, since it runs only once unless one of those
        differs between the clients. Messages and `explain` call the step `name`.
        """
        inputs = flat(argument)
        signature = fl.FunctionType(types_of(inputs), result)
        local_comp = LocalComputation(f"`{name}`", signature, lambda xs: code(*xs))
        return self._call(local_comp, inputs, False)

    def constant(self, array: Array, type_spec: fl.TensorType) -> Var:
        """Adds a literal."""
        return self.apply("literal", lambda: [array], (), type_spec)

    def reduce(self, kind: ReduceKind, value: Value) -> Value:
        """Adds the sum, minimum, maximum or stack of `value` over the clients."""
        members = flat(value)
        types = (stacked_type(v.type) if kind == "stack" else v.type for v in members)
        outputs = tuple(Var(type_spec, False) for type_spec in types)
        self.steps.append(Reduce(kind, members, outputs))
        return like(value, outputs)

    def _call(
        self, local_comp: LocalComputation, inputs: tuple[Var, ...], at_clients: bool
    ) -> Value:
        per_client = at_clients or any(var.per_client for var in inputs)
        result = variables(local_comp.signature.result, per_client)
        self.steps.append(Call(local_comp, inputs, flat(result), per_client))
        return result

    def local(
        self, fn: Function, parameter: fl.Type
    ) -> tuple[LocalComputation, tuple[Var, ...]]:
        """Makes one local computation of `fn`, for a step that calls it in a loop.

        Also returns the variables that `fn` closes over. The local computation takes
        their values after those of the parameter.
        """
        argument = variables(parameter)
        with self._within([], False):
            outputs = flat(fn(argument))
            steps = pipelines.joined(self.steps, outputs)
        calls = [step for step in steps if isinstance(step, Call)]
        if len(calls) != len(steps):
            raise TypeError("A local function cannot aggregate over the clients.")
        own = flat(argument)
        inputs = tuple(dict.fromkeys(own + plans.free_vars(calls, outputs)))

        def function(values: Sequence[FlatValue]) -> list[FlatValue]:
            env = dict(zip(inputs, values, strict=True))
            for call in calls:
                results = call.local_comp.function([env[var] for var in call.inputs])
                env.update(zip(call.outputs, results, strict=True))
            return [env[var] for var in outputs]

        local_comp = LocalComputation(
            " and ".join(dict.fromkeys(call.name for call in calls)) or "a lambda",
            fl.FunctionType(types_of(inputs), types_of(outputs)),
            function,
            frozenset().union(*(call.local_comp.unsupported for call in calls)),
        )
        return local_comp, inputs[len(own) :]
