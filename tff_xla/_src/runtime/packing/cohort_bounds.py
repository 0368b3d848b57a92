"""Chooses the bounds for a cohort of a population whose data are on the devices.

The population's own bounds serve every cohort with one program. They are kept unless
the cohort is far below them, so that one long client does not slow the cohorts that
lack it. The choice depends on the cohort alone, never on earlier calls.
"""

import dataclasses
import functools

import numpy as np

from tff_xla._src.passes.padding import Dim
from tff_xla._src.runtime.client_data.per_client import HostData
from tff_xla._src.values.sequences.columns import Column, bucket, power_of_two

_LEAST_BOUND = 16  # Less room than this is not worth another program.
# Loops stop at the true length, so spare capacity costs only shuffles and the like.
_LEAST_CAPACITY, _CAPACITY_STEP = 1024, 8
_LARGEST_MEAN = 1024


class CohortBounds:
    """For each varying size in a population's sequences, each client's extremes."""

    def __init__(self, data: HostData, columns: tuple[Column, ...]) -> None:
        self._counts, self._longest = data.counts, int(data.counts.max())
        self.mean = float(data.counts.mean())  # Of the lengths.
        self._sizes: dict[Dim, tuple[np.ndarray, np.ndarray]] = {}
        varying = [m for axes in data.measured for m in axes if not isinstance(m, int)]
        # Elements of one shape get a varying axis only from `batch`, by their number.
        mean = min((float(m.mean()) for m in varying), default=self.mean)
        # Rounded, up or down, so that populations that are alike share a program.
        self.mean_size = bucket(int(np.clip(0.85 * mean, _LEAST_BOUND, _LARGEST_MEAN)))
        filled = data.counts > 0
        starts, lasts = data.starts[filled], (data.starts + data.counts - 1)[filled]
        for column, measured in zip(columns, data.measured, strict=True):
            for dim, sizes in zip(column.dims, measured, strict=True):
                if dim and dim.bound > 2 * _LEAST_BOUND and dim not in self._sizes:
                    inner = np.array(sizes)
                    inner[lasts] = dim.bound
                    largest, least = (
                        np.zeros(len(data), int),
                        np.full(len(data), dim.bound),
                    )
                    largest[filled] = np.maximum.reduceat(sizes, starts)
                    least[filled] = np.minimum.reduceat(inner, starts)
                    self._sizes[dim] = largest, least

    @functools.cached_property
    def one_length(self) -> bool:
        """Whether all the population's sequences are equally long."""
        return bool(self._counts.min() == self._longest)

    def capacity(self, clients: np.ndarray) -> int:
        """Returns a bound on the lengths of these clients' sequences."""
        capacity, longest = _LEAST_CAPACITY, self._counts[clients].max()
        while capacity < longest:
            capacity *= _CAPACITY_STEP
        return self._longest if self._longest <= 4 * capacity else capacity

    def bounds(self, clients: np.ndarray) -> tuple[tuple[Dim, int], ...]:
        """Returns the sizes that get a smaller bound for these clients, with it."""
        found = []
        for dim, (largest, least) in self._sizes.items():
            most = int(largest[clients].max())
            bound = max(power_of_two(most), _LEAST_BOUND)
            if 2 * bound < dim.bound:
                full = most > 0 and least[clients].min() == most  # A batch size.
                found.append((dim, most if full else bound))
        return tuple(found)


def narrowed(column: Column, bounds: dict[Dim, int]) -> Column:
    """Returns the column, to be read at smaller bounds."""
    dims = [
        dim and dataclasses.replace(dim, bound=bounds.get(dim, dim.bound))
        for dim in column.dims
    ]
    return dataclasses.replace(column, dims=tuple(dims))
