"""Constants, calls, and ops that pass their inputs on."""

import numpy as np

from tff_xla._src import effects
from tff_xla._src.tensorflow.graph import Node, raw_rule
from tff_xla._src.tensorflow.interpreter import evaluator
from tff_xla._src.tensorflow.values import Tensor, tensors


@raw_rule("Const", "HostConst")
def _constant(node: Node) -> np.ndarray:
    return node["value"]


@raw_rule("Placeholder")
def _placeholder(node: Node) -> None:
    raise ValueError(f"The placeholder `{node.name}` is not bound to a parameter.")


@raw_rule("NoOp")
def _nothing(node: Node) -> None:
    """It is in the graph only to order other nodes."""


@raw_rule(
    "DeepCopy",
    "GuaranteeConst",
    "Identity",
    "IdentityN",
    "PlaceholderWithDefault",
    "PreventGradient",
    "Snapshot",
    "StopGradient",
)
def _identity(node: Node, *values: object) -> tuple[object, ...]:
    return values


@raw_rule("EnsureShape")
def _ensure_shape(node: Node, x: Tensor) -> Tensor:
    if (wanted := node["shape"]) is None:
        return x
    message = f"A tensor does not have the expected shape {list(wanted)}."
    effects.check(len(wanted) == x.ndim, message)
    for size, want in zip(x.shape, wanted, strict=False):
        if want is not None and size != want:
            effects.check(tensors.scalar(size) == want, message)
    return x


@raw_rule("PartitionedCall", "StatefulPartitionedCall")
def _call(node: Node, *args: object) -> list[object]:
    return evaluator.call(node.function("f").returning(node.wanted), args)
