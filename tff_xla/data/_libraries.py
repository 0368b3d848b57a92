"""Takes tables from the libraries that users hold them in."""

from collections.abc import Hashable
from typing import Any


def plain(tables: list[Any]) -> tuple[list[Any], dict[Hashable, tuple[str, ...]]]:
    """Returns each as a pandas or an Arrow table, and what stored codes stand for."""
    import pyarrow as pa

    if not tables:
        raise ValueError("The dict has no tables.")
    found, class_labels = [], dict[str, list[str]]()
    for table in tables:
        if hasattr(table, "with_format"):
            _check_dataset(table, class_labels)
            table = table.with_format("arrow")[:]  # With its shuffles and selections.
        elif not hasattr(table, "iloc"):
            if not hasattr(table, "__arrow_c_stream__"):
                raise TypeError(
                    "Expected a table of pandas, Polars or Arrow, or a Hugging Face "
                    f"dataset, got a {type(table).__name__}. Read a file with one of "
                    "those."
                )
            table = pa.table(table)
        found.append(table)
    return found, {name: tuple(x) for name, x in class_labels.items()}


def _check_dataset(dataset: Any, class_labels: dict[str, list[str]]) -> None:
    """Refuses a Hugging Face dataset whose stored values are not what it stands for."""
    if getattr(dataset, "format", {}).get("type") == "custom":
        raise ValueError(
            "The dataset has a transform, which runs only when rows are indexed. Apply "
            "it with `map`, and not with `with_transform` or `set_transform`."
        )
    for name, feature in (dataset.features or {}).items():
        own = getattr(feature, "names", None)
        if own and class_labels.setdefault(name, own) != own:
            raise ValueError(
                f"The codes in the column {name!r} stand for {class_labels[name]} in "
                f"one dataset, and for {own} in another. Encode the column before "
                "you split the data, or use `align_labels_with_mapping`."
            )


def names(table: Any) -> list[Hashable]:
    """Returns those of the columns of a table from `plain`."""
    return list(table.columns if hasattr(table, "iloc") else table.column_names)
