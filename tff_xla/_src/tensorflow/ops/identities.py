"""Constants, calls, and ops that pass their inputs on."""

from typing import Any

from tff_xla._src import effects
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.interpreter import evaluator
from tff_xla._src.tensorflow.values import tensors


@op_registry.rule("Const", "HostConst", inputs="raw")
def _constant(node: graphs.Node) -> Any:
    return node["value"]


@op_registry.rule("Placeholder", inputs="raw")
def _placeholder(node: graphs.Node) -> None:
    raise ValueError(f"The placeholder `{node.name}` is not bound to a parameter.")


@op_registry.rule("NoOp", inputs="raw")
def _nothing(node: graphs.Node) -> None:
    return None


@op_registry.rule(
    "DeepCopy",
    "GuaranteeConst",
    "Identity",
    "IdentityN",
    "PlaceholderWithDefault",
    "PreventGradient",
    "Snapshot",
    "StopGradient",
    inputs="raw",
)
def _identity(node: graphs.Node, *values: Any) -> Any:
    return values


@op_registry.rule("EnsureShape", inputs="raw")
def _ensure_shape(node: graphs.Node, x: Any) -> Any:
    if (wanted := node["shape"]) is None:
        return x
    message = f"A tensor does not have the expected shape {list(wanted)}."
    effects.check(len(wanted) == x.ndim, message)
    for size, want in zip(x.shape, wanted, strict=False):
        if want is not None and size != want:
            effects.check(tensors.scalar(size) == want, message)
    return x


@op_registry.rule("PartitionedCall", "StatefulPartitionedCall", inputs="raw")
def _call(node: graphs.Node, *args: Any) -> Any:
    return evaluator.call(node.function("f").returning(node.wanted), args)
