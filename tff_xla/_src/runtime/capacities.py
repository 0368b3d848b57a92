"""Chooses the sizes of buffers, so that a few executables serve all cohorts."""

import collections
from collections.abc import Sequence

_REMEMBERED = 16
_SMALLEST = 4
_HEADROOM = 1.5  # The next cohort is as likely to be larger as smaller.
_WORST_WASTE = 16  # Spare room costs memory, but no time: loops stop at real counts.


def power_of_two(size: int) -> int:
    """Rounds up."""
    return 1 << max(size - 1, 0).bit_length()


def near(size: int) -> int:
    """Rounds up by at most a quarter: to 8, 10, 12, 14, 16, 20 and so on."""
    step = max(power_of_two(size) // 8, 1)
    return max(-(-size // step), 1) * step


class Capacities:
    """Remembers the sizes that were used, and uses them again where they suffice."""

    def __init__(self) -> None:
        self._used: collections.deque[tuple[int, ...]] = collections.deque(
            maxlen=_REMEMBERED
        )

    def cover(self, needs: Sequence[int]) -> tuple[int, ...]:
        """Returns a size for each need, at least as large."""
        least = tuple(power_of_two(max(need, _SMALLEST)) for need in needs)
        similar = [
            sizes
            for sizes in list(self._used)
            if len(sizes) == len(least)
            and all(s <= _WORST_WASTE * n for s, n in zip(sizes, least, strict=True))
        ]
        for sizes in similar:
            if all(s >= n for s, n in zip(sizes, least, strict=True)):
                return sizes
        sizes = tuple(power_of_two(max(int(n * _HEADROOM), _SMALLEST)) for n in needs)
        if similar:  # Never shrink one size to grow another, or they would take turns.
            sizes = tuple(map(max, sizes, similar[-1]))
        self._used.append(sizes)
        return sizes
