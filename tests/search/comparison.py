"""Compares a result with the oracle's: structure, shapes, dtypes and values."""

from collections.abc import Mapping

import numpy as np

# Both relative and absolute. Every other dtype must be equal.
TOLERANCE = {"float32": 2e-5, "complex64": 2e-5, "float64": 1e-11, "complex128": 1e-11}


def on_host(value):
    """Returns a result as lists, dicts and NumPy arrays."""
    if isinstance(value, Mapping):
        return {key: on_host(member) for key, member in value.items()}
    if hasattr(value, "dtype") or np.isscalar(value):
        return np.asarray(value)
    return [on_host(member) for member in value]


def difference(got, want, tolerance=TOLERANCE, path="result"):
    """Describes the first difference of two values from `on_host`, if there is one."""
    if isinstance(want, np.ndarray):
        if isinstance(got, np.ndarray) and _agree(got, want, tolerance):
            return None
        return f"{path} is {got!r}, but should be {want!r}"
    if isinstance(want, dict):
        if not isinstance(got, dict) or got.keys() != want.keys():
            return f"{path} is {got!r}, but should have the keys {list(want)}"
        keys = list(want)
    else:
        # `to_jax` stacks the clients, so an array may stand for a list.
        if isinstance(got, np.ndarray) and got.ndim:
            got = [np.asarray(row) for row in got]
        if not isinstance(got, list) or len(got) != len(want):
            return f"{path} is {got!r}, but should have {len(want)} members"
        keys = range(len(want))
    found = (difference(got[k], want[k], tolerance, f"{path}[{k!r}]") for k in keys)
    return next(filter(None, found), None)


def _agree(got, want, tolerance):
    if want.dtype.kind in "OS":
        return got.tolist() == want.tolist()
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if (close := tolerance.get(want.dtype.name)) is not None:
        return np.allclose(got, want, rtol=close, atol=close, equal_nan=True)
    return np.array_equal(got, want, equal_nan=True)
