"""The generic arithmetic intrinsics."""

from collections.abc import Callable

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.compiler.planning.builder import Builder, Value, flat, like, variables
from tff_xla._src.compiler.planning.intrinsics.registry import intrinsic
from tff_xla._src.values import structures


def zeros(type_spec: fl.TensorType) -> np.ndarray:
    """Returns the zero of a type; where a size is unknown, it is empty."""
    return np.zeros(structures.empty_shape(type_spec), type_spec.dtype)


@intrinsic("generic_zero")
def _zero(builder: Builder, type_spec: fl.Type, _: Value) -> Value:
    value = variables(type_spec)
    return jax.tree.map(lambda var: builder.constant(zeros(var.type), var.type), value)


def _binary(name: str, op: Callable[[Array, Array], Array]) -> None:
    @intrinsic(name)
    def rule(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
        def apply(x: Value, y: Value, result: fl.TensorType) -> Value:
            def code(*operands: Array) -> list[Array]:
                return [op(*(jnp.asarray(a, result.dtype) for a in operands))]

            return builder.apply(name, code, (x, y), result)

        left, right = argument
        # One tensor on the right applies to all of the struct on the left.
        rights = flat(jax.tree.broadcast(right, left))
        results = structures.flat_types(type_spec.result)
        triples = zip(flat(left), rights, results, strict=True)
        return like(left, [apply(*triple) for triple in triples])


_binary("generic_plus", jnp.add)
_binary("generic_multiply", jnp.multiply)
_binary("generic_divide", lambda x, y: (x / y).astype(x.dtype))
