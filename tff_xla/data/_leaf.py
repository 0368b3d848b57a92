"""Reads the JSON files of LEAF (Caldas et al., 2018)."""

import itertools
import json
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tff_xla import Population
from tff_xla._src.types import PyTree
from tff_xla.data import _masks


def from_leaf(
    path: str | os.PathLike[str],
    *,
    preprocess: Callable[[Any, Any], tuple[Any, Any]] | None = None,
) -> Population:
    """Reads one of LEAF's data sets, or any other in its format.

    Whole numbers become integers, except in `x` if any is written with a point. A
    string becomes its Unicode code points, and a single character as `y` one integer.
    Examples that differ in length are a `Masked`.

    Args:
        path: A JSON file, or a folder of them such as LEAF's `data/train`.
        preprocess: `preprocess(x, y)` takes one example as JSON has it, and returns its
            two parts as numbers. Use it for words, or for the names of image files.

    Returns:
        A `tff_xla.Population` whose ids are the users, and whose examples are `(x, y)`.

    Examples:
        >>> import json, pathlib
        >>> users = {"ann": {"x": [[0.5, 1.0], [2.0, 0.0]], "y": [1, 0]}}
        >>> leaf = {"users": ["ann"], "num_samples": [2], "user_data": users}
        >>> text = json.dumps(leaf)
        >>> _ = pathlib.Path("train.json").write_text(text)
        >>> data.from_leaf("train.json").client("ann")[1].tolist()
        [1, 0]
    """
    path = pathlib.Path(path).expanduser()
    files = [path]
    if path.is_dir():
        files = sorted(
            x
            for x in path.iterdir()
            if x.suffix.lower() == ".json" and x.name[0] != "."
        )
        if not files:
            inner = sorted({str(x.parent) for x in path.glob("*/*.json")})
            raise FileNotFoundError(
                f"There is no JSON file in {path}."
                + (f" Pass one of {inner}." if inner else "")
            )
    counts: dict[Any, int] = {}
    parts: tuple[list[Any], list[Any]] = [], []
    for file in files:
        for user, columns in _users(file).items():
            if user in counts:
                raise ValueError(
                    f"The user {user!r} of {file} is in an earlier file too. "
                    "Keep training and test files in separate folders."
                )
            counts[user] = len(columns[0])
            if preprocess and counts[user]:
                columns = list(zip(*map(preprocess, *columns), strict=True))
            for name, part, column in zip("xy", parts, columns, strict=True):
                part += (
                    [_numbers(column, f"`{name}` of the user {user!r} in {file}")]
                    if counts[user]
                    else []
                )
    if not parts[0]:
        raise ValueError(f"{path} has no examples.")
    x, y = (_joined(part, name, path) for part, name in zip(parts, "xy", strict=True))
    ends = list(itertools.accumulate(counts.values()))
    rows = {
        user: np.arange(end - n, end)
        for (user, n), end in zip(counts.items(), ends, strict=True)
    }
    return Population.from_columns((x, y), rows)


def _users(file: pathlib.Path) -> dict[Any, list[Any]]:
    """Returns each user's `x` and `y`, once the file has been found consistent."""
    try:
        content = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{file} is cut short, or is not JSON: {error}.") from None
    stored = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(stored, dict):
        raise ValueError(f"{file} is not in LEAF's format: it has no `user_data`.")
    users = content.get("users", list(stored))
    listed = sorted(map(str, users)) if isinstance(users, list) else None
    if listed != sorted(stored):
        odd = sorted(set(listed or ()) ^ set(stored))[:4]
        raise ValueError(
            f"In {file}, `users` does not list each one of `user_data` once."
            # Escaped, since names that differ may look the same.
            + (f" Only one of them has {odd!a}." if odd else "")
        )
    stated, found = content.get("num_samples"), {}
    for place, user in enumerate(map(str, users)):
        own = stored[user] if isinstance(stored[user], dict) else {}
        found[user] = columns = [own.get("x"), own.get("y")]
        if not all(isinstance(x, list) for x in columns):
            raise ValueError(
                f"The user {user!r} in {file} lacks the lists `x` and `y`."
            )
        sizes = [len(x) for x in columns]  # type: ignore[arg-type]
        sizes += stated[place : place + 1] if isinstance(stated, list) else []
        if any(size != sizes[0] for size in sizes):
            raise ValueError(
                f"For the user {user!r} in {file}, `x`, `y` and `num_samples` "
                f"count {sizes} examples."
            )
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has the key {max(keys, key=keys.count)!r} twice")
    return result


def _numbers(column: Any, where: str) -> np.ndarray | list[Any]:
    """Returns one user's column: a list, if of strings or of differing lengths."""
    if all(isinstance(x, str) for x in column):
        return list(column)
    rows = []
    for row, example in enumerate(column):
        try:
            rows.append(array := np.asarray(example))
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf" or np.isnan(array).any():
            raise ValueError(
                f"Example {row} of {where} is {str(example)[:60]}, which is not an "
                "array of numbers. Mend it, or convert it with `preprocess`."
            )
    return np.stack(rows) if len({x.shape for x in rows}) == 1 else rows


def _joined(parts: list[Any], name: str, path: pathlib.Path) -> PyTree:
    """Returns the column of all users."""
    kinds = {isinstance(x[0], str) for x in parts}
    if len(kinds) > 1:
        raise ValueError(
            f"In {path}, `{name}` has strings for some users and numbers for others."
        )
    if is_text := kinds.pop():
        texts = [text for part in parts for text in part]
        if name == "y" and (
            all(map(str.isdigit, texts)) or set(map(len, texts)) != {1}
        ):
            raise ValueError(
                f"In {path}, `y` has strings such as {texts[0]!r}. Convert them to "
                "numbers with `preprocess`."
            )
        parts = [_numbers([list(map(ord, text)) for text in texts], name)]
    if all(type(x) is np.ndarray and x.shape[1:] == parts[0].shape[1:] for x in parts):
        column: PyTree = np.concatenate(parts)
        column = column[:, 0] if is_text and name == "y" else column
    else:
        rows = [x for part in parts for x in part]
        if len({x.shape[1:] for x in rows if x.size}) > 1 or not all(
            x.ndim for x in rows
        ):
            raise ValueError(f"In {path}, the examples of `{name}` differ in shape.")
        column = _masks.pad(rows)

    def narrowed(x: np.ndarray) -> np.ndarray:
        is_whole = (
            (name == "y" or x.dtype.kind != "f")
            and x.dtype != bool
            and np.all(abs(x) < 2**31)
            and np.all(x % 1 == 0)
        )
        return x.astype(
            np.int32
            if is_whole
            else jax.dtypes.canonicalize_dtype(x.dtype)
            if x.dtype.kind == "f"
            else x.dtype
        )

    return jax.tree.map(narrowed, column)
