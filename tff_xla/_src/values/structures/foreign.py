"""Reads the values of PyTorch, pandas, SciPy and TensorFlow, without importing them."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

_ARRAY_METHODS = ("__array__", "__array_interface__", "toarray")


def is_array(value: object) -> bool:
    """Tells whether `to_numpy` reads `value` as a whole."""
    return any(hasattr(value, name) for name in _ARRAY_METHODS)


def to_numpy(value: Any) -> np.ndarray:
    """As `np.asarray`, also for tensors with gradients, on a GPU, or sparse."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "__torch_function__"):
        return _from_torch(value)
    if hasattr(value, "toarray"):
        return value.toarray()
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError):
        if not isinstance(value, list | tuple):
            raise
        return np.array(list(map(to_numpy, value)))


def without_tensor(value: Any) -> Any:
    """Returns a PyTorch tensor as an array, and anything else as it is."""
    return _from_torch(value) if hasattr(value, "__torch_function__") else value


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().to_dense()
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):  # PyTorch does not know NumPy's.
        return tensor.float().numpy(force=True).astype(getattr(jnp, name))
    return tensor.numpy(force=True)


def is_pandas(value: object) -> bool:
    """Tells whether `value` is a `DataFrame` or a `Series`."""
    return hasattr(type(value), "iloc")


def is_frame(value: object) -> bool:
    """Tells whether `value` is a `DataFrame` of pandas or of Polars."""
    return hasattr(type(value), "columns") and hasattr(type(value), "to_numpy")


def is_table(value: Any) -> bool:
    """Tells whether `value` has rows and named columns."""
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None and value.ndim > 0
    return is_pandas(value) and value.ndim == 2


def in_one_order(clients: Iterable[Any]) -> Iterator[object]:
    """Gives data frames that have the same columns the order of the first such frame.

    A frame can be read as a matrix, in which only the order tells the columns apart.
    """
    orders: dict[object, list[object]] = {}

    def ordered(place: object, value: Any) -> object:
        if not is_frame(value) or len(set(names := list(value.columns))) < len(names):
            return value
        order = orders.setdefault((place, frozenset(names)), names)
        return value if order == names else value[order]

    for client in clients:
        if type(client) is tuple:
            yield tuple(ordered(*pair) for pair in enumerate(client))
        elif type(client) is dict:
            yield {key: ordered(key, value) for key, value in client.items()}
        else:
            yield ordered(None, client)


def labelled(value: Any) -> list[tuple[str | None, object]] | None:
    """Returns the columns of a table or the cells of its row, else `None`."""
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return [(name, value[name]) for name in value.dtype.names]
    if not is_pandas(value):
        return None
    if all(isinstance(label, str) for label in value.keys()):  # noqa: SIM118
        return list(value.items())
    numbered = value.ndim == 2 and list(value) == list(range(value.shape[1]))
    return [(None, column) for _, column in value.items()] if numbered else None


def is_endless(value: Any) -> bool:
    """Tells whether `value` is a `tf.data.Dataset` that repeats for ever."""
    return hasattr(value, "as_numpy_iterator") and value.cardinality() == -1
