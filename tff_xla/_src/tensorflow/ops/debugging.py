"""Asserts, printing and the clock."""

import functools
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src import compat, effects, errors
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import tensors

_rule = functools.partial(op_registry.rule, inputs="raw")


def _summary(x: Any, count: int) -> str:
    """Prints the first elements of a tensor, if they are at hand."""
    if compat.is_tracing() and not isinstance(x, np.ndarray):
        return "[?]"
    items = np.asarray(x).ravel()
    shown = items if count < 0 else items[:count]
    words = (
        i.decode(errors="replace") if isinstance(i, bytes) else str(i) for i in shown
    )
    return f"[{' '.join(words)}{'...' * (len(shown) < len(items))}]"


@_rule("Assert", defaults={"summarize": 3})
def _assert(node: graphs.Node, condition: Any, *data: Any) -> None:
    details = " ".join(_summary(x, node["summarize"]) for x in data)
    effects.check(tensors.concrete(condition), f"assertion failed: {details}")


@_rule("CheckNumerics", "CheckNumericsV2")
def _check_numerics(node: graphs.Node, x: Any) -> Any:
    array = tensors.to_jax(x)
    effects.check(~jnp.isnan(array), f"{node['message']} : Tensor had NaN values")
    effects.check(~jnp.isinf(array), f"{node['message']} : Tensor had Inf values")
    return x


def _require_stepwise() -> None:
    if compat.is_tracing():
        raise errors.NotCompilableError("it prints")


@_rule("Print", defaults={"message": "", "summarize": 3})
def _print_tensors(node: graphs.Node, x: Any, *data: Any) -> Any:
    _require_stepwise()
    summaries = (_summary(item, node["summarize"]) for item in data)
    print(node["message"], *summaries, sep="", file=sys.stderr)
    return x


@_rule("PrintV2", defaults={"end": "\n", "output_stream": "stderr"})
def _print(node: graphs.Node, text: np.ndarray) -> None:
    if node["output_stream"].startswith("file://"):
        raise NotImplementedError("Printing to a file is not supported.")
    _require_stepwise()
    stream = sys.stdout if node["output_stream"] == "stdout" else sys.stderr
    print(text.item().decode(errors="replace"), end=node["end"], file=stream)


@_rule("Timestamp")
def _timestamp(node: graphs.Node) -> Any:
    return effects.now()
