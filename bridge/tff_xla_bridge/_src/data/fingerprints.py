"""Names a dataset by its content, so that equal pipelines share a name."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from tff_xla_bridge._src import caches
from tff_xla_bridge._src.data import files, graphs, ops

# They differ between two traces of one function, and change no result.
_LABELS = ("metadata", "shared_name", "_gradient_op_type")
_VARYING_SQL = re.compile(rb"random|'now'|current_|\(\s*\)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """All that the elements of a dataset depend on."""

    digest: bytes = b""
    repeatable: bool = True  # Whether each new copy of it gives the same elements.
    shuffles: bool = False  # Whether one copy may give them in another order each time.
    reads_resources: bool = False  # Whether it reads the user's variables or tables.
    files: tuple[tuple[bytes, bool], ...] = ()  # Paths, and whether of a database.

    def key(self) -> str | None:
        """Returns the name of the elements as they are now, if they can have one."""
        stamps = [
            files.database_stamp(path) if is_database else files.stamp(path)
            for path, is_database in self.files
        ]
        if not self.repeatable or None in stamps:
            return None
        if not stamps:
            return self.digest.hex()
        return hashlib.sha256(self.digest + repr(stamps).encode()).hexdigest()


_UNREPEATABLE = Fingerprint(repeatable=False)
# Each client's new dataset has a new trace of the same functions.
_without_calls = caches.LRUCache[Fingerprint](1024)


def _join(content: bytes, parts: Sequence[Fingerprint]) -> Fingerprint:
    return Fingerprint(
        hashlib.sha256(content + b"".join(part.digest for part in parts)).digest(),
        all(part.repeatable for part in parts),
        any(part.shuffles for part in parts),
        any(part.reads_resources for part in parts),
        tuple(file for part in parts for file in part.files),
    )


class Fingerprinter:
    """Takes the fingerprints of the nodes of one graph."""

    def __init__(self, library: graphs.Library) -> None:
        self._bodies = {f.signature.name: f for f in library.function}
        self._functions: dict[tuple[str, bool], Fingerprint] = {}
        self._nodes: dict[graphs.Node, Fingerprint] = {}

    def __call__(self, output: graphs.Node) -> Fingerprint:
        if output not in self._nodes:
            for node in graphs.ancestors(output):
                if node not in self._nodes:
                    self._nodes[node] = self._node(node)
        return self._nodes[output]

    def _node(self, node: graphs.Node) -> Fingerprint:
        op, attrs = node.op, node.proto.attr
        if op == "Const":
            value = attrs["value"].tensor
            if value.dtype in (tf.resource, tf.variant):
                return _UNREPEATABLE
            return _join(value.SerializeToString(), ())
        # Only here can the files that a function opens be known.
        names_files = op in ops.NESTS and _lists_paths(node.inputs[0])
        parts = [self._nodes[n] for n in node.inputs + node.after]
        for name in graphs.functions_of(node.proto):
            parts.append(self._function(name, names_files))
        parts.append(_of_op(node))
        if names_files and _reader(self._bodies[attrs["f"].func.name]) is not None:
            paths = node.inputs[0].value(0).flat
            parts.append(Fingerprint(files=tuple((path, False) for path in paths)))
        copy = graphs.NodeDef(op=op, attr=attrs)
        return _join(_anonymous(copy).SerializeToString(deterministic=True), parts)

    def _function(self, name: str, may_read: bool = False) -> Fingerprint:
        if (name, may_read) not in self._functions:
            self._functions[name, may_read] = self._body(self._bodies[name], may_read)
        return self._functions[name, may_read]

    def _body(self, function: FunctionDef, may_read: bool) -> Fingerprint:
        copy = FunctionDef()
        copy.CopyFrom(function)
        copy.signature.name = ""
        text = hashlib.sha256(copy.SerializeToString(deterministic=True)).digest()
        if known := _without_calls.get((text, may_read)):
            return known
        reader = _reader(function) if may_read else None
        parts: list[Fingerprint] = []
        for node in copy.node_def:
            parts += map(self._function, graphs.functions_of(node))
            if node.op in self._bodies:
                parts.append(self._function(node.op))
                node.op = ""
            elif node.name != reader and not _is_pure(node.op):
                return _UNREPEATABLE
            _anonymous(node)
        result = _join(copy.SerializeToString(deterministic=True), parts)
        if not parts:
            _without_calls.put((text, may_read), result)
        return result


def _is_pure(op: str) -> bool:
    """Inside a function, seeds and the names of cache files cannot be seen."""
    return ops.is_repeatable(op) and not op.startswith(("Shuffle", "CacheDataset"))


def _anonymous(proto: graphs.NodeDef) -> graphs.NodeDef:
    """Removes, in place, the names that differ between equal pipelines."""
    for label in _LABELS:
        if label in proto.attr:
            del proto.attr[label]
    for reference in graphs.references(proto):
        reference.name = ""
    proto.ClearField("experimental_debug_info")
    return proto


def _of_op(node: graphs.Node) -> Fingerprint:
    """Returns what a node outside any function adds to its inputs."""
    op = node.op
    if op in ops.SHUFFLES:
        seeded = bool(node.value(2) or node.value(3))  # Two zeros stand for no seed.
        return Fingerprint(repeatable=seeded, shuffles=True)
    if op.startswith("CacheDataset"):
        return Fingerprint(repeatable=not node.value(1).item())
    if op == "SqlDataset" and _VARYING_SQL.search(node.value(2).item()):
        return _UNREPEATABLE
    if op in ops.FILES:
        paths = node.value(ops.FILES[op]).flat
        return Fingerprint(files=tuple((path, op == "SqlDataset") for path in paths))
    if op in ops.RESOURCES or op in ops.INITIALIZERS:
        return Fingerprint(reads_resources=True)
    return Fingerprint(repeatable=ops.is_repeatable(op))


def _lists_paths(node: graphs.Node) -> bool:
    if node.op != "TensorSliceDataset" or len(node.inputs) != 1:
        return False
    source = node.inputs[0]
    return source.op == "Const" and source.proto.attr["dtype"].type == tf.string


def _reader(function: FunctionDef) -> str | None:
    """Returns the name of the node that opens the function's first argument."""
    argument = function.signature.input_arg[0].name
    for node in function.node_def:
        if ops.FILES.get(node.op) == 0 and node.input[0] == argument:
            return node.name
    return None
