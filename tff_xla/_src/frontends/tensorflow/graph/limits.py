"""Refuses graphs whose evaluation would not end, or would exhaust the machine."""

from typing import NamedTuple

from tff_xla._src.frontends import local_computation
from tff_xla._src.frontends.tensorflow.graph.graphs import Function

_MAX_DEPTH = 100  # Each level takes several of Python's frames.
_MAX_NODES = 1_000_000


class _Extent(NamedTuple):
    """Of a function in which each call is replaced by the function that it calls."""

    depth: int
    nodes: int


def check(main: Function) -> None:
    """Raises `NotImplementedError` for what TensorFlow itself might still run."""
    extent = _extent(main, (), {})
    if extent.depth > _MAX_DEPTH:
        raise _too_deep()
    if extent.nodes > _MAX_NODES:
        raise NotImplementedError(
            f"With its functions inlined, a TensorFlow graph has {extent.nodes:,} "
            f"nodes; the limit is {_MAX_NODES:,}. Replace Python loops with "
            "`tf.while_loop`."
        )
    local_computation.require_moderate_constants(
        sum(node.constant_bytes for node in main.walk())
    )


def _extent(
    function: Function, callers: tuple[str, ...], known: dict[str, _Extent]
) -> _Extent:
    if len(callers) > _MAX_DEPTH:
        raise _too_deep()
    depth, nodes = 0, len(function.nodes)
    for node in function.nodes.values():
        for name in node.callees:
            if name in callers:
                raise NotImplementedError(
                    f"The TensorFlow function `{name}` is recursive, which XLA cannot "
                    "express. Write it with `tf.while_loop`."
                )
            if name not in known:
                known[name] = _extent(node.library[name], (*callers, name), known)
            depth, nodes = max(depth, known[name].depth + 1), nodes + known[name].nodes
    return _Extent(depth, nodes)


def _too_deep() -> Exception:
    return NotImplementedError(
        f"A TensorFlow graph nests functions, branches or loops more than {_MAX_DEPTH} "
        "deep. Flatten them; `tf.switch_case` replaces a chain of `tf.cond`s."
    )
