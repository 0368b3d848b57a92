"""What the product kernel computes: sums of products over strided axes.

An axis has a size, and a stride in each factor and in the result. The result's stride
is 0 along an axis that is summed over, and a factor's along one that it lacks. So a
matrix product has three axes:

    rows      Axis(m, a=k, b=0, out=n)
    columns   Axis(n, a=0, b=1, out=1)
    terms     Axis(k, a=1, b=n, out=0)

A convolution has one more pair for each spatial axis, and is cut into several regions:
near a border, fewer taps of the window lie on the image.
"""

from collections.abc import Iterable
from typing import NamedTuple

MOST_AXES = 15
FEWEST_COLUMNS = 4  # With fewer, most lanes of a vector would be idle.
UNLIMITED = -1


class Axis(NamedTuple):
    size: int
    a: int
    b: int
    out: int
    limit: int = UNLIMITED  # The number of the run-time size that cuts it short.


class Region(NamedTuple):
    """A box of results, whose sums have the same terms. It is as in `products.h`."""

    a: int  # The offsets of the first elements.
    b: int
    out: int
    column: Axis  # Vectors run along it, so it is contiguous in the result.
    batch: list[Axis]
    rows: list[Axis]  # The results along these share their elements of `b`.
    terms: list[Axis]

    def encoded(self) -> list[int]:
        groups = self.batch, self.rows, self.terms
        axes = [self.column, *self.batch, *self.rows, *self.terms]
        numbers = (number for axis in axes for number in axis)
        return [self.a, self.b, self.out, *map(len, groups), *numbers]


def region(a: int, b: int, out: int, column: Axis, others: Iterable[Axis]) -> Region:
    """Sorts the axes into their groups, each with as few and as long ones as can be."""
    batch: list[Axis] = []
    rows: list[Axis] = []
    terms: list[Axis] = []
    for axis in others:
        if axis.size == 1 and axis.limit == UNLIMITED:
            continue
        if axis.out:
            (batch if axis.b else rows).append(axis)
        elif axis.b < 0 and axis.limit == UNLIMITED:  # A reversed window.
            a, b = a + (axis.size - 1) * axis.a, b + (axis.size - 1) * axis.b
            terms.append(axis._replace(a=-axis.a, b=-axis.b))
        else:
            terms.append(axis)
    batch.sort(key=lambda axis: -axis.out)
    rows.sort(key=lambda axis: -axis.out)
    terms.sort(key=lambda axis: -axis.b)
    *batch, column = _merged([*batch, column])
    return Region(a, b, out, column, batch, _merged(rows), _merged(terms))


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        size, a, b, out, limit = axis
        continued = (size * a, size * b, size * out, UNLIMITED)
        if merged and limit == UNLIMITED and merged[-1][1:] == continued:
            axis = axis._replace(size=merged.pop().size * size)
        merged.append(axis)
    return merged
