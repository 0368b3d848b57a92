"""Chooses the sizes of buffers, so that a few executables serve all cohorts."""

import collections
import math
import operator
from collections.abc import Sequence

from tff_xla._src.sequences.columns import power_of_two

_REMEMBERED = 16
_SMALLEST = 4
_HEADROOM = 1.5  # The next cohort is as likely to be larger as smaller.
_FEW_SLOTS = 32  # An accelerator takes little longer for these than for one.
_WORST_WASTE = 16  # Spare room costs memory, but no time: loops stop at real counts.


class Capacities:
    """Remembers the sizes that were used, and uses them again where they suffice."""

    def __init__(self, tight_slots: bool = False) -> None:
        """With `tight_slots`, a spare slot costs time, as a row of a chunk does."""
        self._tight_slots = tight_slots
        self._used = collections.deque[tuple[int, ...]](maxlen=_REMEMBERED)

    def cover(self, clients: int, needs: Sequence[int]) -> tuple[int, ...]:
        """Returns a device's slots for `clients`, then a size for each need."""
        needs = [clients, *needs]
        limits = [_WORST_WASTE * power_of_two(max(n, _SMALLEST)) for n in needs]
        sizes = [power_of_two(max(int(n * _HEADROOM), _SMALLEST)) for n in needs]
        if self._tight_slots:  # Most cohorts keep their size, so the first is exact.
            limits[0], sizes[0] = 2 * clients + _FEW_SLOTS, max(clients, 1)
        similar = [used for used in list(self._used) if _at_most(used, limits)]
        if enough := [used for used in similar if _at_most(needs, used)]:
            return min(enough) if self._tight_slots else enough[0]
        if similar:  # Never shrink one size to grow another, or they would take turns.
            last = similar[-1]
            if self._tight_slots and len({sizes[0], *(s[0] for s in similar)}) > 1:
                sizes[0] = _with_spread(max(clients, similar[0][0]))
            sizes = list(map(max, sizes, last))
        self._used.append(tuple(sizes))
        return tuple(sizes)


def _at_most(sizes: Sequence[int], limits: Sequence[int]) -> bool:
    return len(sizes) == len(limits) and all(map(operator.le, sizes, limits))


def _with_spread(count: int) -> int:
    """Under Poisson sampling, hardly a cohort is four standard deviations larger."""
    return count + 4 * math.isqrt(count) + 4
