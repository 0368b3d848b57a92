"""Moves what is worked out from an element's strings into a map over the dataset.

The same goes for sparse and ragged tensors, which a dataset holds as variants, and for
strings that are made from an element's numbers, as Keras's `Hashing` makes them.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.framework import function_def_to_graph

from tff_xla_bridge._src.data import graphs, ops
from tff_xla_bridge._src.data.graphs import Node, NodeDef, Specs
from tff_xla_bridge._src.splitting import bodies
from tff_xla_bridge._src.splitting.bodies import Body, CannotSplitError, Functions

# A graph that has none of these, and no strings in its elements, has nothing to move.
OPS = ("AsString", "DeserializeSparse", "RaggedTensorFromVariant", "SparseCross")

_OPAQUE = (tf.string, tf.variant)
_SHAPES = {"Rank", "Shape", "ShapeN", "Size"}
_MAKE_LISTS = ("TensorListFromTensor", "TensorListReserve", "TensorListScatter")
_STATE = {"ReduceDataset": "Tstate", "ScanDataset": "Tstate"}


@dataclasses.dataclass
class _Site:
    """The function that gets the elements, and what it knows about its arguments."""

    function: FunctionDef
    constants: dict[str, Node]
    first: int = 0  # The position of the element among the arguments,
    getter: str | None = None  # unless it is the output of this node.


def is_pure(node: NodeDef, functions: Functions) -> bool:
    """Tells whether the functions that a node calls have no state and no effects."""
    called = bodies.reachable([node], functions).values()
    inner = (n.op for function in called for n in function.node_def)
    return all(op in functions or ops.is_repeatable(op) for op in inner)


def to_numbers(
    main: Body,
    user: NodeDef,
    dataset: Node,
    specs: Specs,
    constant: Callable[[str], Node | None],
) -> tuple[Node, Specs]:
    """Returns a dataset without strings, and changes `user` so that it takes that."""
    is_opaque = any(spec.dtype in _OPAQUE for spec in specs)
    try:
        site = _site(main, user, len(specs), constant)
    except CannotSplitError:
        if is_opaque:
            raise
        return dataset, specs
    function, functions = site.function, main.functions

    def matters(callee: FunctionDef) -> bool:
        called = [callee, *bodies.reachable(callee.node_def, functions).values()]
        has_ops = any(node.op in OPS for f in called for node in f.node_def)
        return has_ops or bodies.passes_any(callee, [tf.string])

    if not is_opaque and not matters(function):
        return dataset, specs
    body = Body(function.node_def, function.ret, functions)
    body.inline(matters)
    arguments = function.signature.input_arg
    if site.getter:
        element = [f"{site.getter}:components:{i}" for i in range(len(specs))]
    else:
        element = [arg.name for arg in arguments[site.first :][: len(specs)]]
    given = dict(zip(element, specs))
    text = {tensor for tensor in element if given[tensor].dtype in _OPAQUE}
    ahead, moved = _partition(body, {*element, *site.constants}, text)
    front = _Front(ahead, moved, given, site.constants, functions)
    kept = [node for node in body.nodes.values() if node.name not in moved]
    columns = [tensor for tensor in element if tensor not in text]
    renamed = {tensor: tensor for tensor in columns}
    reads = [(x, node.op) for node in kept for x in bodies.data_inputs(node)]
    for tensor, op in [*reads, *((x, "") for _, x in sorted(function.ret.items()))]:
        if tensor in text or bodies.node_of(tensor) in moved:
            renamed[tensor] = front.column(tensor, only_shape=op in _SHAPES)
    columns = list(dict.fromkeys(renamed.values()))
    mapped, specs = front.apply(dataset, columns)
    if site.getter:
        names = [f"{site.getter}:components:{i}" for i in range(len(columns))]
    else:
        names = [f"column_{i}" for i in range(len(columns))]
        others = list(map(copy.deepcopy, arguments))
        others[site.first : site.first + len(element)] = [
            type(others[0])(name=name) for name in names
        ]
        del arguments[:]
        arguments.extend(others)
    body.rename({old: names[columns.index(new)] for old, new in renamed.items()})
    for name in moved:  # Others may wait for it.
        waits = [x for x in body.nodes[name].input if x.startswith("^")]
        body.nodes[name] = NodeDef(name=name, op="NoOp", input=waits)
    gone = {f"^{tensor}" for tensor in element}
    for node in body.nodes.values():
        node.input[:] = [tensor for tensor in node.input if tensor not in gone]
    body.write(function.node_def)
    return mapped, specs


def _site(
    main: Body, user: NodeDef, width: int, constant: Callable[[str], Node | None]
) -> _Site:
    inputs = bodies.data_inputs(user)
    if user.op == "MakeIterator":
        iterator = main.origin(inputs[1])
        sites = list(_getters(main, {bodies.node_of(iterator)}, constant))
        if len(sites) != 1 or not sites[0].function.signature.name:
            raise CannotSplitError
        return sites[0]
    if user.op not in {*_STATE, *ops.MAPS} or "f" not in user.attr:
        raise CannotSplitError
    first = len(user.attr[_STATE[user.op]].list.type) if user.op in _STATE else 0
    function = own_copy(user.attr["f"].func, main.functions)
    captured = zip(function.signature.input_arg[first + width :], inputs[1 + first :])
    known = {arg.name: node for arg, x in captured if (node := constant(x))}
    return _Site(function, known, first)


def _getters(
    body: Body, sources: set[str], constant: Callable[[str], Node | None]
) -> Iterator[_Site]:
    """Yields the functions that take elements from an iterator among `sources`."""
    for node in body.ordered():
        inputs = [body.origin(tensor) for tensor in bodies.data_inputs(node)]
        given = [bodies.node_of(tensor) in sources for tensor in inputs]
        if not any(given) or node.op.startswith(("Identity", "MakeIterator", "Delete")):
            continue
        if node.op == "IteratorGetNextAsOptional":
            sources.add(node.name)
        elif node.op in ("IteratorGetNext", "OptionalGetValue"):
            yield _Site(FunctionDef(), {}, getter=node.name)
        elif node.op.endswith(("While", "If")):
            skipped = int(node.op.endswith("If"))  # Its first input is the condition.
            fixed = [constant(tensor) for tensor in inputs[skipped:]]
            if not skipped:
                same = unchanged(body.functions[node.attr["body"].func.name])
                fixed = [x if i in same else None for i, x in enumerate(fixed)]
            for reference in graphs.references(node):
                function = own_copy(reference, body.functions)
                names = [arg.name for arg in function.signature.input_arg]
                known = {name: x for name, x in zip(names, fixed) if x}
                inner = Body(function.node_def, {}, body.functions)
                roots = set(itertools.compress(names, given[skipped:]))
                sites = list(_getters(inner, roots, known.get))
                inner.write(function.node_def)  # It calls the copies now.
                for site in sites:
                    is_here = not site.function.signature.name
                    yield _Site(function, known, 0, site.getter) if is_here else site
        elif node.op != "OptionalHasValue":
            raise CannotSplitError


def unchanged(step: FunctionDef) -> set[int]:
    """Returns the positions at which the body of a loop gives back its argument."""
    body, signature = Body(step.node_def, {}, {}), step.signature
    pairs = enumerate(zip(signature.input_arg, signature.output_arg))
    return {i for i, (x, y) in pairs if body.origin(step.ret[y.name]) == x.name}


def own_copy(reference: tf.compat.v1.NameAttrList, functions: Functions) -> FunctionDef:
    """Makes a node call a copy of its function, which others may call too."""
    function = copy.deepcopy(functions[reference.name])
    reference.name = function.signature.name = f"{reference.name}_{len(functions)}"
    functions[reference.name] = function
    return function


def _partition(
    body: Body, given: set[str], text: set[str]
) -> tuple[dict[str, NodeDef], set[str]]:
    """Returns the nodes that can run ahead, and the names of those that leave `body`.

    These are all that depend on strings, except what is worked out from shapes alone:
    the compiler has to see that those are sizes.
    """
    ahead: dict[str, NodeDef] = {}
    moved: set[str] = set()
    for node in body.ordered():
        inputs = bodies.data_inputs(node)
        is_repeatable = node.op in body.functions or ops.is_repeatable(node.op)
        if not (is_repeatable and is_pure(node, body.functions)) or node.op == "NoOp":
            continue
        if all(x in given or bodies.node_of(x) in ahead for x in inputs):
            ahead[node.name] = node
            follows = any(x in text or bodies.node_of(x) in moved for x in inputs)
            if node.op in OPS or (follows and node.op not in _SHAPES):
                moved.add(node.name)
    # No dataset holds a list of tensors, so one that `body` reads is made there again.
    # A recurrent layer makes such a list of its mask.
    read: set[str] = set()
    for node in reversed(body.ordered()):
        if node.name in read and _is_list_of_numbers(node):
            moved.discard(node.name)
        if node.name not in moved:
            read.update(map(bodies.node_of, bodies.data_inputs(node)))
    return ahead, moved


def _is_list_of_numbers(node: NodeDef) -> bool:
    is_list = node.op.startswith(_MAKE_LISTS)
    return is_list and node.attr["element_dtype"].type not in _OPAQUE


class _Front:
    """The function that is mapped over the dataset."""

    def __init__(
        self,
        nodes: dict[str, NodeDef],
        moved: set[str],
        element: dict[str, tf.TensorSpec],
        constants: dict[str, Node],
        functions: Functions,
    ) -> None:
        self._functions, self._function = functions, FunctionDef()
        function = self._function
        function.signature.name = f"strings_{next(iter(functions))}_{len(functions)}"
        function.signature.is_stateful = True
        needed = set(moved)
        for node in reversed(nodes.values()):
            if node.name in needed:
                needed.update(map(bodies.node_of, bodies.data_inputs(node)))
        self._captured = {n: x for n, x in constants.items() if n in needed}
        self._names = {tensor: f"element_{i}" for i, tensor in enumerate(element)}
        for tensor, spec in element.items():
            dtype = spec.dtype.as_datatype_enum
            function.signature.input_arg.add(name=self._names[tensor], type=dtype)
        for name, node in self._captured.items():
            dtype = node.proto.attr["dtype" if node.op == "Const" else "T"].type
            function.signature.input_arg.add(name=name, type=dtype)
        for node in (node for node in nodes.values() if node.name in needed):
            inputs = [self._names.get(x, x) for x in bodies.data_inputs(node)]
            inputs += [x for x in node.input if x[1:] in moved and x[0] == "^"]
            function.node_def.add(
                name=node.name, op=node.op, attr=node.attr, input=inputs
            )
            if node.op in ops.MAY_CHECK:
                function.signature.control_output.append(
                    f"check_{len(function.node_def)}"
                )
                function.control_ret[function.signature.control_output[-1]] = node.name
        shapes = [spec.shape for spec in element.values()]
        self._spec = self._infer(shapes + [None] * len(self._captured))
        self._lengths: dict[str, tf.TensorSpec] = {}

    def _infer(self, shapes: list[tf.TensorShape]) -> Callable[[str], tf.TensorSpec]:
        called = bodies.reachable(self._function.node_def, self._functions)
        library = graphs.Library(function=called.values())
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library=library))
            convert = function_def_to_graph.function_def_to_graph_def
            graph_def, names = convert(self._function, shapes)
            tf.graph_util.import_graph_def(graph_def, name="")
        return lambda x: tf.TensorSpec.from_tensor(graph.get_tensor_by_name(names[x]))

    def column(self, tensor: str, only_shape: bool) -> str:
        """Returns a tensor of numbers that stands for `tensor`."""
        spec = self._spec(self._names.get(tensor, tensor))
        if spec.dtype not in (tf.string, tf.variant, tf.resource):
            return tensor
        if spec.dtype != tf.string or not only_shape:
            raise CannotSplitError
        name = "length/" + tensor.replace(":", "/")
        if (column := f"{name}:output:0") not in self._lengths:
            source = self._names.get(tensor, tensor)
            self._function.node_def.add(name=name, op="StringLength", input=[source])
            self._lengths[column] = tf.TensorSpec(spec.shape, tf.int32)
        return column

    def apply(self, dataset: Node, columns: list[str]) -> tuple[Node, Specs]:
        """Returns the dataset of `columns`."""
        function = self._function
        if not columns:
            raise CannotSplitError
        tensors = [self._names.get(tensor, tensor) for tensor in columns]
        specs = [self._lengths.get(x) or self._spec(x) for x in tensors]
        for i, (tensor, spec) in enumerate(zip(tensors, specs)):
            dtype = spec.dtype.as_datatype_enum
            function.signature.output_arg.add(name=f"column_{i}", type=dtype)
            function.ret[f"column_{i}"] = tensor
        self._functions[function.signature.name] = function
        inputs = [dataset, *self._captured.values()]
        node = graphs.transformation("MapDataset", inputs, specs)
        node.proto.attr["f"].func.name = function.signature.name
        captured = function.signature.input_arg[len(self._names) :]
        node.proto.attr["Targuments"].list.SetInParent()
        node.proto.attr["Targuments"].list.type.extend(arg.type for arg in captured)
        node.proto.attr["preserve_cardinality"].b = True
        return node, specs
