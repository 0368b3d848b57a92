"""Joins many small tensors into a few vectors, to aggregate those instead.

XLA compiles a kernel for each operation on each tensor, and some of its passes are
quadratic in the arrays that a loop carries. A plan that may be differentiated must not
join them: a tensor without a cotangent would get zeros, and an infinite slope NaN.
"""

import collections
import itertools
import math
from collections.abc import Sequence

import federated_language as fl
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.compiler.planning.builder import Builder, Value, flat, like, types_of
from tff_xla._src.compiler.planning.plan import Var

_SMALL = 2**12  # Elements.
_JOINED = 64  # Tensors in one vector. XLA's concatenation is quadratic too.


class Joining:
    """Which tensors of a struct go into which vector."""

    def __init__(self, builder: Builder, name: str, value: Value) -> None:
        self._builder, self._name, self._value = builder, name, value
        self._types = [var.type for var in flat(value)]
        by_dtype = collections.defaultdict(list)
        for i, spec in enumerate(self._types):
            if _is_small(spec):
                by_dtype[spec.dtype].append(i)
        self._groups = [
            small[start : start + _JOINED]
            for small in by_dtype.values()
            if len(small) >= builder.join_from
            for start in range(0, len(small), _JOINED)
        ]
        self._joined = list(itertools.chain(*self._groups))
        self._apart = sorted(set(range(len(self._types))).difference(self._joined))

    def _sizes(self, group: Sequence[int]) -> list[int]:
        return [math.prod(self._types[i].shape) for i in group]

    def joined(self) -> Value:
        """Returns the value as the vectors, and then the tensors that stay apart."""
        if not self._groups:
            return self._value

        def join(*tensors: Array) -> list[Array]:
            raveled = dict(zip(self._joined, map(jnp.ravel, tensors), strict=True))
            return [jnp.concatenate([raveled[i] for i in g]) for g in self._groups]

        types = [
            fl.TensorType(self._types[group[0]].dtype, [sum(self._sizes(group))])
            for group in self._groups
        ]
        given = flat(self._value)
        small = tuple(given[i] for i in self._joined)
        vectors = self._builder.apply(self._name, join, small, fl.StructType(types))
        return (*vectors, *(given[i] for i in self._apart))

    def split(self, joined: Value) -> Value:
        """Undoes `joined`, for another value of its types."""
        if not self._groups:
            return joined

        def split(*vectors: Array) -> list[Array]:
            pairs = zip(vectors, self._groups, strict=True)
            parts = (x for v, group in pairs for x in lax.split(v, self._sizes(group)))
            shapes = (self._types[i].shape for i in self._joined)
            return list(map(jnp.reshape, parts, shapes))

        count, given = len(self._groups), flat(self._value)
        types = types_of(tuple(given[i] for i in self._joined))
        small = self._builder.apply(self._name, split, tuple(joined[:count]), types)
        places = self._joined + self._apart
        found: dict[int, Var] = dict(
            zip(places, (*small, *joined[count:]), strict=True)
        )
        return like(self._value, [found[i] for i in range(len(found))])


def _is_small(spec: fl.Type) -> bool:
    if not isinstance(spec, fl.TensorType) or spec.dtype.kind != "f":
        return False
    known = spec.shape is not None and None not in spec.shape
    return known and 0 < math.prod(spec.shape) <= _SMALL
