"""Products of matrices."""

import string

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.tensorflow.graph import Node, rule


@rule("MatMul", defaults={"transpose_a": False, "transpose_b": False})
def _matmul(node: Node, a: jax.Array, b: jax.Array) -> jax.Array:
    contracted = [0 if node["transpose_a"] else 1], [1 if node["transpose_b"] else 0]
    return lax.dot_general(a, b, (contracted, ((), ())))


@rule(
    "BatchMatMul",
    "BatchMatMulV2",
    "BatchMatMulV3",
    defaults={"adj_x": False, "adj_y": False},
)
def _batch_matmul(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    if "Tout" in node:
        x, y = x.astype(node["Tout"]), y.astype(node["Tout"])
    return jnp.matmul(
        x.mT.conj() if node["adj_x"] else x, y.mT.conj() if node["adj_y"] else y
    )


@rule("Einsum")
def _einsum(node: Node, *operands: jax.Array) -> jax.Array:
    inputs, output = node["equation"].replace(" ", "").split("->")
    labels = list(output.replace("...", "."))
    distinct = "".join(dict.fromkeys(labels))
    result = jnp.einsum(f"{inputs}->{distinct.replace('.', '...')}", *operands)
    if len(distinct) == len(labels):
        return result
    spare = [c for c in string.punctuation if c != "."]
    batch = "".join(spare[: result.ndim - len(distinct) + 1])
    return _on_diagonals(result, output.replace("...", batch))


def _on_diagonals(x: jax.Array, labels: str) -> jax.Array:
    """Spreads `x` over an output with repeated labels, as a trace's gradient has."""
    sizes = dict(zip(dict.fromkeys(labels), x.shape, strict=True))
    shape = [sizes[label] for label in labels]
    x = lax.broadcast_in_dim(x, shape, [labels.index(label) for label in sizes])
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            i, j = (lax.broadcasted_iota(jnp.int32, shape, a) for a in (first, axis))
            x = jnp.where(i == j, x, 0)
    return x
