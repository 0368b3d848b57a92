"""Resource variables, which are new in each call of a leaf."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src import effects, structures
from tff_xla._src.tensorflow.arrays import strided_slice
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.interpreter import evaluator
from tff_xla._src.tensorflow.values import resources, tensors

_rule = functools.partial(op_registry.rule, inputs="raw")


@_rule("VarHandleOp", defaults={"shared_name": ""})
def _handle(node: graphs.Node) -> resources.Handle:
    return resources.allocate(None, node)


@_rule("VarIsInitializedOp")
def _is_initialized(node: graphs.Node, variable: resources.Handle) -> Any:
    return np.array(resources.current().get(variable) is not None)


@_rule("ReadVariableOp")
def _read(node: graphs.Node, variable: resources.Handle) -> Any:
    return resources.read(variable)


@_rule("VariableShape", defaults={"out_type": np.dtype(np.int32)})
def _shape(node: graphs.Node, variable: resources.Handle) -> Any:
    return tensors.from_sizes(resources.read(variable).shape, node["out_type"])


@_rule("AssignVariableOp")
def _assign(node: graphs.Node, variable: resources.Handle, value: Any) -> None:
    resources.write(variable, value)


@_rule("DestroyResourceOp")
def _destroy(node: graphs.Node, resource: resources.Handle) -> None:
    resources.write(resource, None)


@_rule("DisableCopyOnRead")
def _hint(node: graphs.Node, variable: resources.Handle) -> None:
    return None


def _as(op: str, node: graphs.Node, *inputs: Any) -> Any:
    """Evaluates the op on tensors that does the same."""
    twin = node.fresh_copy()
    twin.op = op
    return evaluator.apply(twin, list(inputs))[0][0]


@_rule("AssignAddVariableOp", "AssignSubVariableOp")
def _assign_sum(node: graphs.Node, variable: resources.Handle, value: Any) -> None:
    if (old := resources.read(variable)).shape != value.shape:
        raise ValueError(f"Cannot update a variable of {old.shape} with {value.shape}.")
    op = "AddV2" if node.op == "AssignAddVariableOp" else "Sub"
    resources.write(variable, _as(op, node, old, value))


@_rule("ResourceCountUpTo")
def _count_up_to(node: graphs.Node, variable: resources.Handle) -> Any:
    xp, (old,) = tensors.namespace(resources.read(variable))
    effects.check(old < node["limit"], f"Reached limit of {node['limit']}.")
    resources.write(variable, xp.asarray(old + 1))
    return old


@_rule("ResourceStridedSliceAssign", defaults=strided_slice.DEFAULTS)
def _assign_slice(node: graphs.Node, variable: resources.Handle, *rest: Any) -> None:
    old, (*spec, value) = resources.read(variable), rest
    resources.write(
        variable, strided_slice.resolve(node, old.shape, *spec).write(old, value)
    )


@_rule("ResourceGather", defaults={"batch_dims": 0})
def _gather(node: graphs.Node, variable: resources.Handle, indices: Any) -> Any:
    axis = np.array(node["batch_dims"] + indices.ndim * (node["batch_dims"] < 0))
    return _as("GatherV2", node, resources.read(variable), indices, axis)


@_rule("ResourceGatherNd")
def _gather_nd(node: graphs.Node, variable: resources.Handle, indices: Any) -> Any:
    return _as("GatherNd", node, resources.read(variable), indices)


@_rule(*(f"ResourceScatterNd{op}" for op in ("Add", "Max", "Min", "Sub", "Update")))
def _scatter_nd(node: graphs.Node, variable: resources.Handle, *rest: Any) -> None:
    op = node.op.replace("ResourceScatterNd", "TensorScatter")
    resources.write(variable, _as(op, node, resources.read(variable), *rest))


_SCATTERS = {
    "ResourceScatterAdd": "add",
    "ResourceScatterDiv": "divide",
    "ResourceScatterMax": "max",
    "ResourceScatterMin": "min",
    "ResourceScatterMul": "multiply",
    "ResourceScatterSub": "subtract",
    "ResourceScatterUpdate": "set",
}


@_rule(*_SCATTERS)
def _scatter(
    node: graphs.Node, variable: resources.Handle, indices: Any, rows: Any
) -> None:
    old, where = resources.read(variable), tensors.concrete(indices)
    effects.check((where >= 0) & (where < old.shape[0]), "An index is out of range.")
    if structures.is_text(old):
        new = old.copy()
        new[tensors.static(indices, "an index of strings"), ...] = rows
    else:
        update = getattr(tensors.to_jax(old).at[where], _SCATTERS[node.op])
        new = jnp.asarray(update(tensors.to_jax(rows))).astype(old.dtype)
    resources.write(variable, new)
