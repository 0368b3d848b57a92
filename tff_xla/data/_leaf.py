"""Reads the JSON files of LEAF (Caldas et al., 2018)."""

import copy
import functools
import json
import os
import pathlib
from collections.abc import Callable
from typing import Any

from tff_xla import Population
from tff_xla.data import _leaf_columns, _randomness, _row_labels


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
            It must not be random.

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
    x, y = _leaf_columns.Column("x"), _leaf_columns.Column("y")
    for file in files:
        for user, columns in _users(file).items():
            if user in counts:
                raise ValueError(
                    f"The user {user!r} of {file} is in an earlier file too. "
                    "Keep training and test files in separate folders."
                )
            counts[user] = len(columns[0])
            if not counts[user]:
                continue
            if preprocess and not x.parts:
                head = functools.partial(_preprocessed_head, preprocess, columns)
                _randomness.require_fixed("preprocess", head)
            if preprocess:
                columns = list(zip(*map(preprocess, *columns), strict=True))
            for column, own in zip((x, y), columns, strict=True):
                column.add(own, f"the user {user!r} in {file}")
    if not x.parts:
        raise ValueError(f"{path} has no examples.")
    examples = x.features(), y.labels(of_text=x.is_text)
    return Population.from_columns(examples, _row_labels.consecutive(counts))


def _preprocessed_head(preprocess: Callable[..., Any], columns: list[Any]) -> list[Any]:
    """Preprocesses copies of the first examples, since it may change them in place."""
    return list(map(preprocess, *copy.deepcopy([x[:16] for x in columns])))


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
    # LEAF's own reader ignores `num_samples`, which is too high for its Shakespeare.
    found = {}
    for user in map(str, users):
        own = stored[user] if isinstance(stored[user], dict) else {}
        found[user] = columns = [own.get("x"), own.get("y")]
        if not all(isinstance(x, list) for x in columns):
            raise ValueError(
                f"The user {user!r} in {file} lacks the lists `x` and `y`."
            )
        sizes = [len(x) for x in columns]  # type: ignore[arg-type]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"For the user {user!r} in {file}, `x` and `y` count {sizes} examples."
            )
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has the key {max(keys, key=keys.count)!r} twice")
    return result
