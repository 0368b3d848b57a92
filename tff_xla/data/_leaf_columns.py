"""Turns the `x` or the `y` of LEAF's users into numbers, or says what is at fault."""

import collections
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import rounding
from tff_xla.data import _masks, _spellings

_OR_PREPROCESS = "Mend it, or convert it with `preprocess`."


class Column:
    """One of the two columns, which gets the examples of one user at a time."""

    def __init__(self, name: str) -> None:
        self.name = name
        # For each user, an array, or a list of strings or of arrays that differ.
        self.parts: list[Any] = []
        self._users: list[str] = []
        self._float = np.dtype(jax.dtypes.canonicalize_dtype(float))
        # The user, the row and the value of the first integer that a float would round.
        self._rounded: tuple[int, int, int] | None = None

    @property
    def is_text(self) -> bool:
        return isinstance(self.parts[0][0], str)

    def add(self, examples: Sequence[Any], user: str) -> None:
        """Takes a user's examples. `user` is what an error calls that user."""
        self._users.append(user)
        if all(isinstance(x, str) for x in examples):
            self.parts.append(list(examples))
            return
        rows = []
        for row, example in enumerate(examples):
            try:
                rows.append(array := np.asarray(example))
            except ValueError:
                array = np.array(None)
            if array.dtype.kind not in "biuf" or np.isnan(array).any():
                cause = f"It is not an array of numbers. {_OR_PREPROCESS}"
                self._refuse(-1, row, example, cause)
        alike = len({x.shape for x in rows}) == 1
        self.parts.append(part := np.stack(rows) if alike else rows)
        flat = part if alike else np.concatenate([x.ravel() for x in rows])
        if not self._rounded and np.any(np.abs(flat) >= 2**24):
            self._find_rounded(examples)

    def features(self) -> PyTree:
        """Returns the column of all users, as `x`."""
        if not (texts := self._texts()):
            return jax.tree.map(self._narrowed, self._numbers())
        if fault := _spellings.numbers(texts) or _spellings.file_names(texts):
            self._refuse_text(fault.text, f"{fault.cause}, as `preprocess` can.")
        return self._code_points()

    def labels(self, of_text: bool) -> PyTree:
        """Returns the column of all users, as the `y` of text or of numbers."""
        if not (texts := self._texts()):
            return jax.tree.map(self._narrowed, self._numbers())
        digits = [text for text in texts if text.isdigit()]
        odd = [text for text in texts if len(text) != 1]
        if len(digits) == len(texts) or not of_text:
            odd += digits
        if odd:
            cause = f"Convert strings such as {odd[0]!r} to numbers with `preprocess`."
            self._refuse_text(odd[0], cause)
        if not of_text and (fault := _spellings.misspelt(texts, markers=True)):
            self._refuse_text(fault.text, f"{fault.cause}, or use `preprocess`.")
        return self._code_points()[:, 0]

    def _texts(self) -> collections.Counter[str]:
        """Counts the strings, if all the users have strings."""
        worded = [i for i, x in enumerate(self.parts) if isinstance(x[0], str)]
        if 0 < len(worded) < len(self.parts):
            cause = f"It is a string, but other users have numbers. {_OR_PREPROCESS}"
            self._refuse(worded[0], 0, self.parts[worded[0]][0], cause)
        return collections.Counter(text for i in worded for text in self.parts[i])

    def _code_points(self) -> PyTree:
        texts = [text for part in self.parts for text in part]
        encoded = "".join(texts).encode("utf-32-le", "surrogatepass")
        values = np.frombuffer(encoded, "<i4")
        lengths = np.fromiter(map(len, texts), int, len(texts))
        if np.ptp(lengths):
            return _masks.of_flat(values, lengths, None)
        return values.reshape(len(texts), lengths[0])

    def _numbers(self) -> PyTree:
        if all(type(x) is np.ndarray for x in self.parts) and (
            len({x.shape[1:] for x in self.parts}) == 1
        ):
            return np.concatenate(self.parts)
        rows = [x for part in self.parts for x in part]
        forms = collections.Counter(map(_form, filter(np.size, rows)))
        usual = max(forms, key=forms.__getitem__, default=None)
        for user, part in enumerate(self.parts):
            for row, x in enumerate(part):
                if (x.size and _form(x) != usual) or (not x.size and usual == (0, ())):
                    cause = "The examples differ in shape; only their first axis may."
                    self._refuse(user, row, x.tolist(), cause)
        return _masks.pad(rows)

    def _narrowed(self, x: np.ndarray) -> np.ndarray:
        if x.dtype == bool:
            return x
        may_be_whole = self.name == "y" or x.dtype.kind != "f"
        if may_be_whole and np.all(abs(x) < 2**31) and np.all(x % 1 == 0):
            return x.astype(np.int32)
        if x.dtype.kind != "f":
            return x
        if self._rounded:
            self._refuse(
                *self._rounded,
                f"As it is among floats, {self._float} would round that integer. Shift "
                "or scale it, or make it a float, with `preprocess`.",
            )
        return x.astype(jax.dtypes.canonicalize_dtype(x.dtype))

    def _find_rounded(self, examples: Sequence[Any]) -> None:
        for row, example in enumerate(examples):
            cells = np.array(example, object).flat
            integers = np.array([x for x in cells if isinstance(x, int | np.integer)])
            if (lost := rounding.rounded(integers, self._float)).any():
                self._rounded = len(self.parts) - 1, row, int(integers[lost][0])
                return

    def _refuse_text(self, text: str, cause: str) -> NoReturn:
        user = next(i for i, part in enumerate(self.parts) if text in part)
        self._refuse(user, self.parts[user].index(text), text, cause)

    def _refuse(self, user: int, row: int, value: object, cause: str) -> NoReturn:
        raise ValueError(
            f"Example {row} of `{self.name}` of {self._users[user]} has {value!r:.60}. "
            f"{cause}"
        )


def _form(example: np.ndarray) -> tuple[int, tuple[int, ...]]:
    return example.ndim, example.shape[1:]
