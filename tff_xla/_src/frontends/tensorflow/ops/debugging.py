"""Asserts, printing and the clock."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import compat, errors
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.values import Tensor, tensors, to_jax
from tff_xla._src.passes import effects


def _summary(x: Tensor, count: int) -> str:
    """Prints the first elements of a tensor, if they are known."""
    if compat.is_tracing() and not isinstance(x, np.ndarray):
        return "[?]"
    items = np.asarray(x).ravel()
    shown = items if count < 0 else items[:count]
    words = (
        i.decode(errors="replace") if isinstance(i, bytes) else str(i) for i in shown
    )
    return f"[{' '.join(words)}{'...' * (len(shown) < len(items))}]"


@raw_rule("Assert", defaults={"summarize": 3})
def _assert(node: Node, condition: Tensor, *data: Tensor) -> None:
    details = " ".join(_summary(x, node["summarize"]) for x in data)
    effects.check(tensors.concrete(condition), f"assertion failed: {details}")


@raw_rule("CheckNumerics", "CheckNumericsV2")
def _check_numerics(node: Node, x: Tensor) -> Tensor:
    array = to_jax(x)
    effects.check(~jnp.isnan(array), f"{node['message']} : Tensor had NaN values")
    effects.check(~jnp.isinf(array), f"{node['message']} : Tensor had Inf values")
    return x


def _require_stepwise() -> None:
    if compat.is_tracing():
        raise errors.NotCompilableError("it prints")


@raw_rule("Print", defaults={"message": "", "summarize": 3})
def _print_tensors(node: Node, x: Tensor, *data: Tensor) -> Tensor:
    _require_stepwise()
    summaries = (_summary(item, node["summarize"]) for item in data)
    print(node["message"], *summaries, sep="", file=sys.stderr)
    return x


@raw_rule("PrintV2", defaults={"end": "\n", "output_stream": "stderr"})
def _print(node: Node, text: np.ndarray) -> None:
    if node["output_stream"].startswith("file://"):
        raise NotImplementedError("Printing to a file is not supported.")
    _require_stepwise()
    stream = sys.stdout if node["output_stream"] == "stdout" else sys.stderr
    print(text.item().decode(errors="replace"), end=node["end"], file=stream)


@raw_rule("Timestamp")
def _timestamp(node: Node) -> jax.Array:
    return effects.now()
