"""Chooses the sizes of cohort that share a program with a `federated_stack`.

A bound can change how floats round, so the choice depends on this cohort's size and on
the code alone, never on earlier calls.
"""

import warnings

from tff_xla._src.base import tracebacks
from tff_xla._src.passes.padding import Dim
from tff_xla._src.values.sequences.columns import bucket

_FEW = 8  # Code that asks for the size, as `len` does, gets a branch for this many.
_TOLERATED = 3  # Programs for one size each.


def choices(count: int) -> list[Dim]:
    """Lists the first axes to try for a stack. If none serves, its size is exact."""
    bound = max(bucket(count), _FEW)
    below = max(
        (b for b in (bound * 2 // 3, bound * 3 // 4) if _is_bound(b)), default=0
    )
    spans = [(below + 1, bound)]
    if bound - below > _FEW:
        start = (count - 1) // _FEW * _FEW
        spans.append((start + 1, start + _FEW))
    return [Dim("cohort", high, least=low, most_cases=_FEW) for low, high in spans]


def _is_bound(size: int) -> bool:
    return size >= _FEW and bucket(size) == size


def note_exact(sizes: set[int], count: int, cause: str) -> None:
    """Adds to the sizes that had a program of their own, and warns once of too many."""
    if count not in sizes:
        sizes.add(count)
        if len(sizes) == _TOLERATED + 1:
            warnings.warn(
                "Each size of cohort is compiled anew, because the code that reads its "
                f"`federated_stack` needs the exact size: {cause}",
                RuntimeWarning,
                stacklevel=tracebacks.stacklevel(),
            )
