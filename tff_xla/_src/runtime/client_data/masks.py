"""Finds the clients that a boolean mask picks from a population."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tff_xla._src.values.structures import foreign


def has_keys(value: Any) -> bool:
    """Tells whether `value` is a series or a mapping of Booleans."""
    if isinstance(value, Mapping):
        flags = list(value.values())
    elif foreign.is_pandas(value) and value.ndim == 1:
        flags = value.tolist()
    else:
        return False
    return bool(flags) and all(isinstance(x, bool | np.bool_) for x in flags)


def by_keys(mask: Any, positions: Mapping[Hashable, int]) -> np.ndarray:
    """Returns the positions of the clients for whose ids `mask` is true."""
    keys, flags = zip(*mask.items(), strict=True)
    true = np.flatnonzero(flags)
    is_numbered = (
        foreign.is_pandas(mask)
        and mask.index.name is None
        and keys == tuple(range(len(positions)))
    )
    if len(keys) == len(positions) and positions.keys() == set(keys):
        picked = np.sort(np.array([positions[keys[i]] for i in true], np.intp))
        if not is_numbered or np.array_equal(picked, true):
            return picked
        cause = "could be of ids or of positions, which are other clients here"
    elif is_numbered:
        return true
    else:
        odd = [*(x for x in keys if x not in positions), *positions.keys() - set(keys)]
        cause = "does not have each client's id once"
        cause += f": only one of the two has {odd[0]!r}" if odd else ""
    raise ValueError(
        f"The mask's index {cause}. Pass the ids, as `mask.index[mask]`, or a mask in "
        "the population's order, as `mask.to_numpy()`."
    )
