"""Turns a plan back into a `Computation`: one lambda around one flat block."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import federated_language as fl
from federated_language.framework import Call, Lambda, Reference, Selection, Struct
from federated_language.framework import ComputationBuildingBlock as Node

from tff_xla._src.compiler.planning import placements, stack_intrinsic, to_plan
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.builder import types_of
from tff_xla._src.compiler.planning.intrinsics import placement
from tff_xla._src.compiler.planning.placements import Place
from tff_xla._src.compiler.planning.plan import Var
from tff_xla._src.frontends import protos, registry
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values import structures

Vars = Sequence[Var]
Body = Callable[[list[Node]], Node]  # Writes code, given the flat values that it takes.

_ZIP = {
    Place.SERVER: "federated_zip_at_server",
    Place.ALL_CLIENTS: placement.ZIP_ALL_EQUAL,
    Place.EACH_CLIENT: "federated_zip_at_clients",
}
_MAP = {
    Place.SERVER: "federated_apply",
    Place.ALL_CLIENTS: "federated_map_all_equal",
    Place.EACH_CLIENT: "federated_map",
}


def plan_of(comp: fl.framework.ConcreteComputation) -> plans.Plan:
    """Returns a plan whose local computations keep the protos that they came from."""
    return to_plan.make_plan(registry.proto_of(comp), protos.from_proto_for_writing)


def to_computation(
    plan: plans.Plan, parameter: fl.Type | None, result: fl.Type
) -> fl.framework.ConcreteComputation:
    """Returns the computation of these types, whose flat values are the plan's."""
    writer = _Writer(placements.of_variables(plan, parameter))
    if parameter is not None:
        writer.unpack(Reference("arg", parameter), plan.inputs)
    for step in plan.steps:
        writer.unpack(writer.bind(writer.step(step)), step.outputs)
    value = writer.pack(iter(plan.outputs), result)
    body = fl.framework.Block(writer.bindings, value) if writer.bindings else value
    proto = Lambda(None if parameter is None else "arg", parameter, body).to_proto()
    signature = fl.FunctionType(parameter, result)
    proto.type.CopyFrom(signature.to_proto())
    return fl.framework.ConcreteComputation(
        computation_proto=proto,
        context_stack=fl.framework.get_context_stack(),
        annotated_type=signature,
    )


def _intrinsic(
    uri: str, argument: Node, result: fl.Type, parameter: fl.Type | None = None
) -> Node:
    signature = fl.FunctionType(parameter or argument.type_signature, result)
    return Call(fl.framework.Intrinsic(uri, signature), argument)


def _flat_values(node: Node) -> list[Node]:
    """Selects the parts of a value that are not structs."""
    type_spec = node.type_signature
    if not isinstance(type_spec, fl.StructType):
        return [node]
    fields = (Selection(node, index=i) for i in range(len(type_spec)))
    return [part for field in fields for part in _flat_values(field)]


def _nest(type_spec: fl.Type, make: Callable[[fl.Type], Node]) -> Node:
    if not isinstance(type_spec, fl.StructType):
        return make(type_spec)
    return Struct([(name, _nest(field, make)) for name, field in type_spec.items()])


def _unflatten(type_spec: fl.Type, values: list[Node]) -> Node:
    rest = iter(values)
    return _nest(type_spec, lambda _: next(rest))


def _call(local_comp: LocalComputation, values: list[Node]) -> Node:
    function = fl.framework.CompiledComputation(protos.to_proto(local_comp))
    if (parameter := local_comp.signature.parameter) is None:
        return Call(function)
    return Call(function, _unflatten(parameter, values))


class _Writer:
    """Binds a name to the result of each step."""

    def __init__(self, places: placements.Places) -> None:
        self.bindings: list[tuple[str, Node]] = []
        self._places = places
        self._nodes: dict[Var, Node] = {}
        self._names = (f"v{i}" for i in itertools.count())

    def bind(self, node: Node) -> Node:
        self.bindings.append((next(self._names), node))
        return Reference(self.bindings[-1][0], node.type_signature)

    def unpack(self, node: Node, variables: Vars) -> None:
        """Binds `variables` to the flat values of `node`."""
        values = []
        for part in _flat_values(node):
            type_spec = part.type_signature
            if not isinstance(getattr(type_spec, "member", None), fl.StructType):
                values.append(part)
                continue
            for i in range(len(structures.flat_types(type_spec))):
                select = self._lambda(type_spec.member, operator.itemgetter(i))
                values.append(self.bind(self._map(select, part, Place.of(type_spec))))
        self._nodes |= zip(variables, values, strict=True)

    def pack(self, variables: Iterator[Var], type_spec: fl.Type) -> Node:
        """Returns a value of this type, made of the next variables."""

        def part(type_spec: fl.Type) -> Node:
            own = [next(variables) for _ in structures.flat_types(type_spec)]
            member = getattr(type_spec, "member", type_spec)
            nest = functools.partial(_unflatten, member)
            return self.bind(self._run(nest, own, Place.of(type_spec)))

        return _nest(type_spec, part)

    def step(self, step: plans.Step) -> Node:
        if isinstance(step, plans.Call):
            place = self._places[step.outputs[0]]
            return self._run(lambda xs: _call(step.local_comp, xs), step.inputs, place)
        members = self.bind(self._run(Struct, step.members, Place.EACH_CLIENT))
        state = types_of(step.outputs)
        if isinstance(step, plans.Reduce):
            stacks = step.kind == "stack"
            uri = stack_intrinsic.URI if stacks else f"federated_{step.kind}"
            return _intrinsic(uri, members, Place.SERVER.holding(state))
        return self._aggregate(step, members, state)

    def _aggregate(self, step: plans.Aggregate, members: Node, state: fl.Type) -> Node:
        def closure(comp: LocalComputation, second: fl.Type, captured: Vars) -> Node:
            pair, rest = fl.StructType([state, second]), self._nodes_of(captured)
            return self._lambda(pair, lambda values: _call(comp, values + rest))

        member = types_of(step.members)
        zero = Struct(self._nodes_of(step.zero))
        accumulate = closure(step.accumulate, member, step.accumulate_captured)
        merge = closure(step.merge, state, step.merge_captured)
        report = self._lambda(state, Struct)
        # The state's type may be more general than the zero's or the functions' own.
        takes = (state, member), (state, state), state
        functions = [fl.FunctionType(parameter, state) for parameter in takes]
        declared = fl.StructType([members.type_signature, state, *functions])
        argument = Struct([members, zero, accumulate, merge, report])
        result = Place.SERVER.holding(state)
        return _intrinsic("federated_aggregate", argument, result, declared)

    def _nodes_of(self, variables: Vars) -> list[Node]:
        return [self._nodes[var] for var in variables]

    def _lambda(self, parameter: fl.Type, body: Body) -> Node:
        name = next(self._names)
        return Lambda(name, parameter, body(_flat_values(Reference(name, parameter))))

    def _run(self, body: Body, inputs: Vars, place: Place) -> Node:
        """Evaluates local code on `inputs`, moved to `place`."""
        if place is Place.UNPLACED:
            return body(self._nodes_of(inputs))
        member = types_of(inputs)
        if inputs:
            moved = Struct([self._moved(var, place) for var in inputs])
            zipped = _intrinsic(_ZIP[place], moved, place.holding(member))
        else:
            zipped = self._placed(Struct([]), place)
        return self._map(self._lambda(member, body), self.bind(zipped), place)

    def _map(self, function: Node, value: Node, place: Place) -> Node:
        type_spec = function.type_signature
        parameter = fl.StructType([type_spec, place.holding(type_spec.parameter)])
        result = place.holding(type_spec.result)
        return _intrinsic(_MAP[place], Struct([function, value]), result, parameter)

    def _moved(self, var: Var, place: Place) -> Node:
        node = self._nodes[var]
        if self._places[var] is Place.UNPLACED:
            return self._placed(node, place)
        if self._places[var] is Place.SERVER and place is not Place.SERVER:
            result = Place.ALL_CLIENTS.holding(node.type_signature.member)
            return self.bind(_intrinsic("federated_broadcast", node, result))
        return node

    def _placed(self, node: Node, place: Place) -> Node:
        place = min(place, Place.ALL_CLIENTS)
        uri = f"federated_value_at_{'server' if place is Place.SERVER else 'clients'}"
        return self.bind(_intrinsic(uri, node, place.holding(node.type_signature)))
