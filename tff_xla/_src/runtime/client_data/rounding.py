"""Refuses integers that would be rounded by being stacked with floats."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from tff_xla._src.values.structures import foreign


def require_exact(columns: Iterable[tuple[Hashable, Any]], dtype: np.dtype) -> None:
    """Raises if `dtype` cannot hold an integer of the named columns."""
    if dtype.kind != "f":
        return
    for name, column in columns:
        values = np.asarray(column)
        if values.dtype.kind in "iu" and (lost := rounded(values, dtype)).any():
            place = tuple(np.argwhere(lost)[0])
            raise ValueError(
                f"The column {name!r} has the integer {values[place]} in row "
                f"{place[0]}, counting from 0, which {dtype} would round when it is "
                "stacked with floats. Shift or scale the column, or allow the rounding "
                "with `astype(float)`."
            )


def require_exact_matrix(table: Any, dtype: np.dtype | None = None) -> None:
    """As `require_exact`, if `table` is a data frame that is read as one array."""
    if not foreign.is_frame(table):
        return
    if foreign.is_pandas(table):
        has_floats, columns = any(x.kind == "f" for x in table.dtypes), table.items()
    else:
        has_floats = any(x.is_float() for x in table.dtypes)
        columns = table.to_dict().items()
    if has_floats and len(set(table.dtypes)) > 1:
        require_exact(columns, dtype or np.dtype(jax.dtypes.canonicalize_dtype(float)))


def rounded(integers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Tells for each integer whether a float of `dtype` would change it."""
    with np.errstate(invalid="ignore", over="ignore"):
        return integers.astype(dtype).astype(integers.dtype) != integers
