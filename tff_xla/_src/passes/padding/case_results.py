"""Gives the results of all the cases of a function one type."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import ArrayLike, Aval, PyTree, Size
from tff_xla._src.passes.padding import cases, symbols
from tff_xla._src.passes.padding.sizes import Sizes
from tff_xla._src.passes.padding.values import Dim, Padded, is_padded

_LONGEST_NAME = 80


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one result is padded."""

    aval: Aval  # With the padded shape.
    dims: tuple[Dim | None, ...]
    sizes: tuple[ArrayLike | None, ...]

    def wrap(self, data: jax.Array) -> jax.Array | Padded:
        return Padded(data, self.sizes, self.dims) if any(self.dims) else data


def layouts(
    found: cases.Cases, inputs: Mapping[Dim, jax.Array], sizes: Sizes
) -> tuple[Any, list[Layout]]:
    """Returns the structure of the results, and the layout of each."""
    traces = found.traces
    trees = [jax.tree.structure(case.traced.out_shape) for case in traces]
    types = [[(aval.dtype, aval.ndim) for aval in case.out_avals] for case in traces]
    if trees.count(trees[0]) != len(trees) or types.count(types[0]) != len(types):
        raise errors.NotCompilableError(
            "the structure, dtype or rank of its result depends on a size that varies"
        )

    def axis(lengths: Sequence[Size]) -> tuple[Any, ...]:
        if len(set(lengths)) == 1 and not sizes.is_padded(lengths[0]):
            return lengths[0], None, None
        for dim, size in inputs.items():
            if list(lengths) == [case.sizes[dim] for case in traces]:
                return dim.bound, dim, size
        dim = _derived_dim(lengths, found)
        remaining = iter(lengths)
        values = [
            sizes.value(next(remaining) if isinstance(case, cases.Case) else 0)
            for case in found.outcomes
        ]
        return dim.bound, dim, lax.select_n(found.index, *values)

    result = []
    for avals in zip(*(case.out_avals for case in traces), strict=True):
        axes = list(map(axis, zip(*(aval.shape for aval in avals), strict=True)))
        shape, dims, values = (tuple(a[part] for a in axes) for part in range(3))
        weak_type = all(aval.weak_type for aval in avals)
        aval = avals[0].update(shape=shape, weak_type=weak_type)
        result.append(Layout(aval, dims, values))
    return trees[0], result


def _derived_dim(lengths: Sequence[Size], found: cases.Cases) -> Dim:
    """Names a size so that equal names mean equal sizes."""

    def label(symbol: str) -> str:
        return repr(found.dims[symbol].name) if symbol in found.dims else symbol

    name = " | ".join(symbols.describe(length, label) for length in lengths)
    if len(found.boxes) > 1:
        boxes = [
            {dim.name: sizes for dim, sizes in box.items()}
            for box, case in zip(found.boxes, found.outcomes, strict=True)
            if isinstance(case, cases.Case)
        ]
        name += f" by {boxes}"
    if len(name) > _LONGEST_NAME:
        name = hashlib.sha256(name.encode()).hexdigest()[:16]
    lows, highs = zip(*map(symbols.extremes, lengths), strict=True)
    return Dim(name, max(*highs, 1), may_be_empty=min(lows) < 1)


def merge(tree: PyTree) -> PyTree:
    """Makes one `Padded` of an inner call's result whose data is padded too."""

    def merge_one(x: PyTree) -> PyTree:
        if not is_padded(x) or not is_padded(x.data):
            return x
        if len(x.data.dims) != len(x.dims):
            raise errors.NotCompilableError(
                "it stacks a varying number of arrays whose sizes vary"
            )
        owners = [x.data if dim is None else x for dim in x.dims]
        sizes = tuple(owner.sizes[axis] for axis, owner in enumerate(owners))
        dims = tuple(owner.dims[axis] for axis, owner in enumerate(owners))
        return Padded(x.data.data, sizes, dims)

    return jax.tree.map(merge_one, tree, is_leaf=is_padded)
