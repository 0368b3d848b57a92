"""Turns one column of a table into numbers, or says which row is at fault."""

import collections
import functools
import io
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from tff_xla.data import _masks, _spellings


class Column:
    """A named column, as an Arrow array or as a list of arrays and images.

    Args:
        name: Its name in the table.
        given: Its values, from pandas or Arrow.
        table: The table's key, if several are read.
    """

    def __init__(self, name: Any, given: Any, table: Any = None) -> None:
        self.name, self.cells, self._table = name, None, table
        self._index = given.index if hasattr(given, "iloc") else None
        if (
            getattr(given, "dtype", None) is np.dtype(object)
            and len(given)
            and _is_cell(given.iloc[0])
        ):
            self.cells = list(given)
            return
        try:
            array = (
                pa.array(given, from_pandas=True) if hasattr(given, "iloc") else given
            )
        except (pa.ArrowException, OverflowError):
            self._refuse_mixed(given)
        self.array = (
            array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        )
        self._require_present(self.array)

    def refuse(self, row: int, what: str, remedy: str) -> NoReturn:
        """Raises the error for a row."""
        table = "" if self._table is None else f" of the table {self._table!r}"
        label = row if self._index is None else self._index[row : row + 1].tolist()[0]
        where = "" if label == row else f" (its index label is {label!r})"
        raise ValueError(
            f"The column {self.name!r}{table} has {what} in row {row}, counting from "
            f"0{where}. {remedy}"
        ) from None

    def _refuse_mixed(self, given: Any) -> NoReturn:
        """Names the first cell of the rarest type, in a column that Arrow refused."""
        if given.isna().any():
            self._missing(_first(given.isna()))
        cells = given.tolist()
        kinds = [float if isinstance(x, numbers.Real) else type(x) for x in cells]
        counts = collections.Counter(kinds)
        row = kinds.index(min(counts, key=lambda kind: (counts[kind], kind is float)))
        if len(counts) == 1 and kinds[0] is float:
            row = int(np.argmax(np.abs(np.array(cells, object))))
        kind = type(cells[row]).__name__
        self.refuse(
            row,
            f"an {kind}" if kind == "int" else f"a {kind}",
            f"It is {cells[row]!r:.60}. Give the column one type, of at most 64 bits.",
        )

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """How many rows have each string; empty if the column is not of strings."""
        if self.cells is not None or not _is_text((array := _plain(self.array)).type):
            return {}
        texts, counts = compute.value_counts(array).flatten()
        return dict(zip(texts.to_pylist(), counts.to_pylist(), strict=True))

    def check(self, fault: _spellings.Fault | None, otherwise: str = "") -> None:
        """Raises the error for a fault, if its string is in this column."""
        if fault and fault.text in self.counts:
            row = _first(compute.equal(_plain(self.array), fault.text))
            self.refuse(row, repr(fault.text), f"{fault.cause}. {otherwise}".strip())

    @property
    def is_categorical(self) -> bool:
        return self.cells is None and types.is_dictionary(self.array.type)

    def names(self) -> list[str] | None:
        """Lists its different strings, or all its categories; `None` if it has none."""
        if self.cells is not None:
            return None
        values = self.array.dictionary if self.is_categorical else self.array
        return (
            compute.unique(_plain(values)).to_pylist()
            if _is_text(values.type)
            else None
        )

    def codes(self, classes: Sequence[Any]) -> np.ndarray:
        """Returns each row's position in `classes`."""
        values = _plain(self.array)
        try:
            found = compute.index_in(values, pa.array(classes, values.type))
        except pa.ArrowException:
            remedy = f"Its classes, such as {classes[0]!r}, have another type."
            self.refuse(0, repr(values[0].as_py()), remedy)
        if found.null_count:
            row = _first(found.is_null())
            self.refuse(row, repr(values[row].as_py()), "It is not among `classes`.")
        return found.to_numpy()

    def recoded(self, names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
        """Returns the positions in `classes` of the `names` that it has codes for."""
        stored, places = (
            self._flat(self.array, None),
            {x: i for i, x in enumerate(classes)},
        )
        codes = np.array([places.get(name, -1) for name in names])[stored]
        if (odd := (codes < 0) & (stored >= 0)).any():
            name = names[stored[_first(odd)]]
            self.refuse(_first(odd), repr(name), "It is not among `classes`.")
        return np.where(stored < 0, stored, codes)  # Hugging Face's -1 is no class.

    def ids(self) -> np.ndarray | tuple[np.ndarray, list[Any]]:
        """Returns integer ids, or the rank of each row's id and the sorted ids."""
        if (names := self.names()) is not None:
            self.check(
                _spellings.misspelt(self.counts),
                "If it is a client of its own, give the clients numbers for ids.",
            )
            return self.codes(names := sorted(names)), names
        array = None if self.cells else _plain(self.array)
        if array is None or not _is_number(array.type):
            self.refuse(0, "no id", "A client's id is a string or an integer.")
        values = array.to_numpy(zero_copy_only=False)
        if values.dtype.kind == "f" and (odd := ~(values % 1 == 0)).any():
            self.refuse(_first(odd), str(values[_first(odd)]), "An id is no fraction.")
        if values.dtype.kind == "f" and (odd := np.spacing(abs(values)) > 1).any():
            remedy = "A float that large may be a rounded id. Read the ids as integers."
            self.refuse(_first(odd), str(values[_first(odd)]), remedy)
        return values if values.dtype.kind in "iu" else values.astype(np.int64)

    def numbers(self, length: int | None) -> np.ndarray | _masks.Masked:
        """Returns an array with the table's rows, padded if they differ."""
        if self.cells is not None:
            return self._stacked(self.cells, length)
        self.check(
            _spellings.numbers(self.counts)
            or _spellings.booleans(self.counts)
            or _spellings.file_names(self.counts),
            "If the column holds categories, list them in `classes`.",
        )
        array = _plain(self.array)
        if isinstance(array, pa.FixedShapeTensorArray):
            self._flat(
                array.storage.flatten(),
                np.repeat(np.arange(len(array)), array.type.storage_type.list_size),
            )
            return array.to_numpy_ndarray()
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if _is_image(array.type):
            return self._stacked(
                list(map(self._decoded, range(len(array)), array)), length
            )
        if not _is_list(array.type):
            return self._flat(array, None)
        lengths = compute.list_value_length(array).to_numpy()
        values = self._flat(array.flatten(), np.repeat(np.arange(len(array)), lengths))
        if length is None and len(np.unique(lengths)) == 1:
            return values.reshape(len(array), lengths[0], *values.shape[1:])
        return _masks.of_flat(values, lengths, length)

    def _flat(self, array: pa.Array, rows: np.ndarray | None) -> np.ndarray:
        """`rows` has the table's row for each item, unless that is its position."""
        self._require_present(array, rows)
        if _is_list(array.type):
            assert rows is not None
            sizes = compute.list_value_length(array).to_numpy()
            if (odd := sizes != sizes[:1]).any():
                self.refuse(
                    rows[_first(odd)], "another shape", "Only its first axis may vary."
                )
            values = self._flat(array.flatten(), np.repeat(rows, sizes))
            return values.reshape(len(array), sizes.max(initial=0), *values.shape[1:])
        if types.is_decimal(array.type):
            is_whole, exact, array = (
                not array.type.scale,
                array,
                array.cast(pa.float64()),
            )
            if is_whole and 2**24 < np.abs(array).max(initial=0) < 2**63:
                array = exact.cast(pa.int64())  # A float32 would round it.
        if not _is_number(kind := array.type):
            remedy = "Convert it to numbers."
            if _is_text(kind):
                remedy = (
                    "Tokenise the column; or if it holds categories, make it "
                    "categorical or list them in `classes`."
                )
            self.refuse(
                0 if rows is None or not len(rows) else rows[0],
                "text" if _is_text(kind) else f"a value of the type {kind}",
                remedy,
            )
        values = array.to_numpy(zero_copy_only=False)
        if values.dtype.kind == "f" and np.isnan(values.min(initial=0)):
            row = _first(np.isnan(values))
            self._missing(row if rows is None else rows[row])
        return values

    def _require_present(self, array: pa.Array, rows: np.ndarray | None = None) -> None:
        if array.null_count:
            row = _first(array.is_null())
            self._missing(row if rows is None else rows[row])

    def _missing(self, row: int) -> NoReturn:
        self.refuse(row, "a missing value", "Fill it, or drop the row.")

    def _decoded(self, row: int, cell: pa.Scalar) -> Any:
        from PIL import Image

        stored = cell.as_py()
        stored = stored if isinstance(stored, dict) else {"bytes": stored}
        try:
            with Image.open(
                io.BytesIO(stored["bytes"])
                if stored["bytes"]
                else stored.get("path") or ""
            ) as image:
                return image.copy()
        except OSError as error:
            self.refuse(row, f"no image ({error})", "Decode or drop it.")

    def _stacked(
        self, cells: list[Any], length: int | None
    ) -> np.ndarray | _masks.Masked:
        is_image = hasattr(cells[0], "convert") if cells else False
        # A palette's indices are no colours.
        arrays = [
            np.asarray(x.convert("RGB") if getattr(x, "mode", "") == "P" else x)
            for x in cells
        ]
        for row, x in enumerate(arrays):
            if cells[row] is None or (x.dtype.kind == "f" and np.isnan(x).any()):
                self._missing(row)
            fixed = slice(0 if is_image else 1, None)
            if (
                x.dtype.kind not in "biuf"
                or not x.ndim
                or x.shape[fixed] != arrays[0].shape[fixed]
            ):
                self.refuse(
                    row,
                    f"{x.dtype}{[*x.shape]}",
                    f"It needs numbers like row 0's {[*arrays[0].shape]}.",
                )
        if is_image or (length is None and len(set(map(len, arrays))) == 1):
            return np.stack(arrays)
        return _masks.pad(arrays, length)


def narrowed(arrays: Sequence[np.ndarray]) -> np.dtype:
    """Returns the dtype that JAX gives these, unless an integer would not fit."""
    wide = np.result_type(*arrays)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(wide))
    if dtype != wide and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if any(
            x.min(initial=0) < limits.min or x.max(initial=0) > limits.max
            for x in arrays
        ):
            return wide
    return dtype


def _first(flags: Any) -> int:
    return int(np.argmax(np.asarray(flags)))


def _plain(array: pa.Array) -> pa.Array:
    if types.is_dictionary(array.type):
        array = _plain(array.dictionary).take(array.indices)
    return array.cast(pa.large_string()) if _is_text(array.type) else array


def _is_cell(value: object) -> bool:
    """Tells an image or an array that Arrow cannot hold."""
    return hasattr(value, "convert") or getattr(value, "ndim", 0) > 1


def _is_number(kind: pa.DataType) -> bool:
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def _is_text(kind: pa.DataType) -> bool:
    return (
        types.is_string(kind)
        or types.is_large_string(kind)
        or types.is_string_view(kind)
    )


def _is_list(kind: pa.DataType) -> bool:
    return (
        types.is_list(kind)
        or types.is_large_list(kind)
        or types.is_fixed_size_list(kind)
    )


def _is_image(kind: pa.DataType) -> bool:
    """Hugging Face stores an image as its file's bytes or path."""
    if types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return (
        types.is_binary(kind)
        or types.is_large_binary(kind)
        or types.is_binary_view(kind)
    )
