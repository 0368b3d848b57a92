"""Finds the nodes that work on a local computation's string arguments.

Those inside a branch, a loop or a dataset's function are first copied out of it, if
they read only what is known beforehand. There they may fail where the program would
never have run them, so whoever runs them must be ready to use the original instead.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tff_xla_bridge._src.data import graphs, ops
from tff_xla_bridge._src.data.graphs import NodeDef
from tff_xla_bridge._src.splitting import bodies, signatures, strings
from tff_xla_bridge._src.splitting.bodies import Body, CannotSplitError

_OPAQUE = (tf.string, tf.variant, tf.resource)


class Partition:
    """Sorts the nodes of a body, of which it may change the calls.

    `ahead` names what can run before the body, starting with the `known` arguments.
    `moved` names those of them that must, starting with the `text` arguments.
    `arguments` has the dtypes of a function's arguments, and is empty for a graph.
    """

    def __init__(
        self, body: Body, known: set[str], text: set[str], arguments: dict[str, int]
    ) -> None:
        self._body, self._arguments = body, arguments
        self.ahead, self.moved = known | text, set(text)
        body.inline(lambda function: bodies.passes_any(function, [tf.string]))
        for node in body.ordered():
            inputs = bodies.data_inputs(node)
            has_text = any(map(self._is_text, inputs))
            if self._can_run(node) and self.ahead.issuperset(
                map(bodies.node_of, inputs)
            ):
                self.ahead.add(node.name)
                self.moved.update([node.name] * has_text)
                if has_text and node.op.startswith(
                    ops.FILLS
                ):  # The table holds them now.
                    self.moved.add(bodies.node_of(body.origin(inputs[0])))
            elif has_text and graphs.functions_of(node):
                self._hoist(node)

    def dtype(self, tensor: str) -> int:
        """Returns the dtype of a tensor of the body."""
        if (name := bodies.node_of(tensor)) in self._arguments:
            return self._arguments[name]
        return signatures.output(self._body.nodes[name], tensor, self._body.functions)[
            1
        ]

    def crossing(self) -> list[str]:
        """Lists the tensors of moved nodes that the other nodes read."""
        kept = (n for n in self._body.nodes.values() if n.name not in self.moved)
        read = dict.fromkeys(x for node in kept for x in bodies.data_inputs(node))
        return [tensor for tensor in read if bodies.node_of(tensor) in self.moved]

    def front(self) -> list[NodeDef]:
        """Copies the moved nodes and what they need, without waits for any others."""
        nodes, needed = self._body.nodes, set[str]()
        pending = list(self.moved)
        while pending:
            if (name := pending.pop()) in needed or name not in nodes:
                continue
            needed.add(name)
            pending += map(bodies.node_of, bodies.data_inputs(nodes[name]))
            if nodes[name].op == "HashTableV2":
                pending += (x.name for x in nodes.values() if self._fills(x, name))
        if not needed <= self.ahead:
            raise CannotSplitError
        return [
            NodeDef(name=x.name, op=x.op, attr=x.attr, input=bodies.data_inputs(x))
            for x in self._body.ordered()
            if x.name in needed
        ]

    def remove(self, renamed: dict[str, str]) -> None:
        """Leaves nothing of the moved nodes but the order of effects."""
        self._body.rename(renamed)
        for name in self.moved.intersection(self._body.nodes):
            waits = [x for x in self._body.nodes[name].input if x.startswith("^")]
            self._body.nodes[name] = NodeDef(name=name, op="NoOp", input=waits)

    def _fills(self, node: NodeDef, table: str) -> bool:
        is_fill = node.op.startswith(ops.FILLS)
        return is_fill and bodies.node_of(self._body.origin(node.input[0])) == table

    def _is_text(self, tensor: str) -> bool:
        return bodies.node_of(tensor) in self.moved and self.dtype(tensor) in _OPAQUE

    def _can_run(self, node: NodeDef) -> bool:
        functions = self._body.functions
        if "Dataset" in node.op or node.op.startswith("Dummy"):
            # A dataset that is opened in a loop starts its seeded shuffles afresh.
            makes = not self._arguments and self.dtype(node.name) in _OPAQUE[1:]
            return makes and node.op != "ReduceDataset"
        if node.op == "HashTableV2" or node.op.startswith(ops.FILLS):
            return not self._arguments
        is_repeatable = node.op in functions or ops.is_repeatable(node.op)
        return (
            is_repeatable
            and not node.op.startswith(("NoOp", "Placeholder"))
            and strings.is_pure(node, functions)
        )

    def _hoist(self, node: NodeDef) -> None:
        """Does the work of the node's functions on strings, and passes the results."""
        body, functions = self._body, self._body.functions
        span = signatures.passed(node, functions)
        given = dict(enumerate(node.input[span.start : span.stop]))
        if name := signatures.loop_body(node):
            given = {i: given[i] for i in sorted(strings.unchanged(functions[name]))}
        given = {
            i: x
            for i, x in given.items()
            if bodies.node_of(x) in self.ahead and self.dtype(x) != tf.variant
        }
        text = {i for i, x in given.items() if self._is_text(x)}
        made: dict[str, str] = {}  # For each new argument, its tensor in this body.
        copies = [strings.own_copy(x, functions) for x in graphs.references(node)]
        for function in copies:
            args = function.signature.input_arg
            names = [arg.name for arg in args[len(args) - len(span) :]]
            inner = Body(function.node_def, function.ret, functions)
            outer = {names[i]: x for i, x in given.items()}
            if function.signature.name == signatures.loop_body(node):
                for i in text:  # Not through nodes that are about to move.
                    function.ret[function.signature.output_arg[i].name] = names[i]
            part = Partition(
                inner,
                set(outer),
                {names[i] for i in text},
                {arg.name: arg.type for arg in args},
            )
            prefix = f"{node.name}/{function.signature.name}/"
            for hoisted in part.front():
                self.moved.update(
                    [prefix + hoisted.name] * (hoisted.name in part.moved)
                )
                hoisted.name = prefix + hoisted.name
                hoisted.input[:] = [outer.get(x, prefix + x) for x in hoisted.input]
                body.nodes[hoisted.name] = hoisted
                self.ahead.add(hoisted.name)
            returned = [
                x for x in function.ret.values() if bodies.node_of(x) in part.moved
            ]
            if function.signature.name == signatures.loop_body(node):
                for i in text:
                    returned.remove(names[i])
            renamed = {}
            for tensor in dict.fromkeys([*part.crossing(), *sorted(returned)]):
                if part.dtype(tensor) in _OPAQUE:
                    raise CannotSplitError
                renamed[tensor] = f"tff_xla_{len(args)}_{len(made)}"
                made[renamed[tensor]] = prefix + tensor
            part.remove(renamed)
            inner.write(function.node_def)
        dtypes = {name: self.dtype(tensor) for name, tensor in made.items()}
        for function in copies:
            is_body = function.signature.name == signatures.loop_body(node)
            signatures.add_arguments(function, dtypes, is_body)
        signatures.add_inputs(
            node, list(made.values()), list(dtypes.values()), functions
        )
        self._blank(node, {span[i]: given[i] for i in text})

    def _blank(self, node: NodeDef, text: dict[int, str]) -> None:
        """Gives a node empty strings at the positions that nothing reads any more."""
        blank = graphs.constant(np.array(b"", object)).proto
        blank.name = f"{node.name}/blank"
        self._body.nodes[blank.name] = blank
        for position, tensor in text.items():
            if self.dtype(tensor) != tf.string:
                raise CannotSplitError
            node.input[position] = f"{blank.name}:output:0"
            if node.op.endswith("While"):  # It gave them back.
                forms = [f":{position}", f":output:{position}"]
                self._body.rename({node.name + form: tensor for form in forms})
                for shape in node.attr["output_shapes"].list.shape[position:][:1]:
                    shape.CopyFrom(tf.TensorShape(None).as_proto())
