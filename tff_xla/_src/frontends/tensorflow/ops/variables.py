"""Resource variables, which are new in each call of a graph."""

import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.interpreter import evaluator
from tff_xla._src.frontends.tensorflow.values import (
    Handle,
    Tensor,
    resources,
    tensors,
    to_jax,
)
from tff_xla._src.passes import effects
from tff_xla._src.values import structures


@raw_rule("VarHandleOp", defaults={"shared_name": ""})
def _handle(node: Node) -> Handle:
    return resources.allocate(None, node)


@raw_rule("VarIsInitializedOp")
def _is_initialized(node: Node, variable: Handle) -> np.ndarray:
    return np.array(resources.current().get(variable) is not None)


@raw_rule("ReadVariableOp")
def _read(node: Node, variable: Handle) -> Tensor:
    return resources.read(variable)


@raw_rule("VariableShape", defaults={"out_type": np.dtype(np.int32)})
def _shape(node: Node, variable: Handle) -> Tensor:
    return tensors.from_sizes(resources.read(variable).shape, node["out_type"])


@raw_rule("AssignVariableOp")
def _assign(node: Node, variable: Handle, value: object) -> None:
    resources.write(variable, value)


@raw_rule("DestroyResourceOp")
def _destroy(node: Node, resource: Handle) -> None:
    resources.write(resource, None)


@raw_rule("DisableCopyOnRead")
def _hint(node: Node, variable: Handle) -> None:
    """TensorFlow's hint about memory, which changes no value."""


def _as(op: str, node: Node, *inputs: Tensor) -> Tensor:
    """Evaluates `op`, which does to a tensor what the node does to a variable."""
    twin = node.fresh_copy()
    twin.op = op
    return evaluator.apply(twin, list(inputs))[0][0]


@raw_rule("AssignAddVariableOp", "AssignSubVariableOp")
def _assign_sum(node: Node, variable: Handle, value: Tensor) -> None:
    if (old := resources.read(variable)).shape != value.shape:
        raise ValueError(f"Cannot update a variable of {old.shape} with {value.shape}.")
    op = "AddV2" if node.op == "AssignAddVariableOp" else "Sub"
    resources.write(variable, _as(op, node, old, value))


@raw_rule("ResourceCountUpTo")
def _count_up_to(node: Node, variable: Handle) -> Array:
    xp, (old,) = tensors.namespace(resources.read(variable))
    effects.check(old < node["limit"], f"Reached limit of {node['limit']}.")
    resources.write(variable, xp.asarray(old + 1))
    return old


@raw_rule("ResourceGather", defaults={"batch_dims": 0})
def _gather(node: Node, variable: Handle, indices: Tensor) -> Tensor:
    axis = np.array(node["batch_dims"] + indices.ndim * (node["batch_dims"] < 0))
    return _as("GatherV2", node, resources.read(variable), indices, axis)


@raw_rule("ResourceGatherNd")
def _gather_nd(node: Node, variable: Handle, indices: Tensor) -> Tensor:
    return _as("GatherNd", node, resources.read(variable), indices)


_UPDATES = {"ResourceStridedSliceAssign": "TensorStridedSliceUpdate"} | {
    f"ResourceScatterNd{kind}": f"TensorScatter{kind}"
    for kind in ("Add", "Max", "Min", "Sub", "Update")
}


@raw_rule(*_UPDATES)
def _update(node: Node, variable: Handle, *rest: Tensor) -> None:
    old = resources.read(variable)
    resources.write(variable, _as(_UPDATES[node.op], node, old, *rest))


_SCATTERS = {
    "ResourceScatterAdd": "add",
    "ResourceScatterDiv": "divide",
    "ResourceScatterMax": "max",
    "ResourceScatterMin": "min",
    "ResourceScatterMul": "multiply",
    "ResourceScatterSub": "subtract",
    "ResourceScatterUpdate": "set",
}


@raw_rule(*_SCATTERS)
def _scatter(node: Node, variable: Handle, indices: Tensor, rows: Tensor) -> None:
    old, where = resources.read(variable), tensors.concrete(indices)
    effects.check((where >= 0) & (where < old.shape[0]), "An index is out of range.")
    if structures.is_text(old):
        new = old.copy()
        new[tensors.static(indices, "an index of strings"), ...] = rows
    else:
        update = getattr(to_jax(old).at[where], _SCATTERS[node.op])
        new = jnp.asarray(update(to_jax(rows))).astype(old.dtype)
    resources.write(variable, new)
