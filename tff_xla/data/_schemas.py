"""What the numbers of a population stand for, so that two can be compared."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import federated_language as fl
import jax

from tff_xla import Population
from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import examples, store
from tff_xla._src.values.structures import foreign


class Schema(NamedTuple):
    """The names that were lost when tables became arrays.

    Attributes:
        classes: For each column of codes, its values in the order of their codes.
        features: For the path of each matrix in an example, the names of its columns.
    """

    classes: Mapping[Hashable, tuple[Any, ...]] = {}
    features: Mapping[str, tuple[Hashable, ...]] = {}

    def merged(self, clients: object, batch: PyTree) -> "Schema":
        """Adds the schema of `clients`, or raises if a number means something else.

        Args:
            clients: A population or a cohort. Other values add nothing.
            batch: A pytree with a leaf for each array that the model takes.
        """
        other = of(clients)
        classes = dict(self.classes)
        for column, own in other.classes.items():
            known = classes.get(column, ())
            _require_same_codes(column, known, own)
            classes[column] = max(known, own, key=len)
        # A frame that the model takes as a dict is read by name, in any order.
        arrays = _by_path(batch) if other.features else {}
        features = {path: x for path, x in other.features.items() if path in arrays}
        for path, own in features.items():
            _require_same_order(self.features.get(path, own), own)
        return Schema(classes, {**features, **self.features})


def of(clients: object) -> Schema:
    """Returns the schema of a population or of a cohort."""
    population = getattr(clients, "_population", clients)
    if not isinstance(population, Population):
        return Schema()
    if population._schema is None:
        first = next(
            (x for x in population._store.objects if type(x) is not list), None
        )
        population._schema = of_columns(first)
    return population._schema


def widened(batch: PyTree, clients: object) -> PyTree | None:
    """Returns the types of `batch` with floats where only `clients` have fractions.

    A file's column of whole numbers is read as integers, though another file may have
    a 4.5 in it. The result is `None` if the types fit as they are.
    """
    held = getattr(getattr(clients, "_population", clients), "_store", None)
    if not isinstance(held, store.Arrays) or not held.leaves:
        return None
    columns, types = _by_path(held.build(held.leaves)), _by_path(batch)
    floats = {
        path: fl.TensorType(jax.dtypes.canonicalize_dtype(float), x.shape)
        for path, x in types.items()
        if x.dtype.kind in "iu" and getattr(columns.get(path), "has_fractions", False)
    }
    tree = jax.tree.structure(batch)
    return jax.tree.unflatten(tree, (types | floats).values()) if floats else None


def of_columns(columns: PyTree) -> Schema:
    """Returns the schema of a pytree whose leaves may be data frames."""
    frames = {
        path: tuple(x.columns)
        for path, x in _by_path(columns).items()
        if foreign.is_frame(x)
    }
    return Schema(features=frames)


def _by_path(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, examples.is_list)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def _require_same_codes(
    column: Hashable, known: tuple[Any, ...], own: tuple[Any, ...]
) -> None:
    if own is known:
        return
    for code, (before, now) in enumerate(zip(known, own, strict=False)):
        if before != now:
            raise ValueError(
                f"In the column {column!r}, the code {code} stands for {now!r} in "
                f"these clients, but for {before!r} in the model's other data. Read "
                "the tables in one call of `from_table`, or pass "
                "`classes=data.classes(train)`. For another task, make another model."
            )


def _require_same_order(known: tuple[Hashable, ...], own: tuple[Hashable, ...]) -> None:
    # Frames that share no name, such as one made of an array, cannot be compared.
    if own == known or set(own).isdisjoint(known):
        return
    for place, (before, now) in enumerate(zip(known, own, strict=False)):
        if before != now:
            raise ValueError(
                f"Feature {place} is the column {now!r} in these clients, but "
                f"{before!r} in the model's other data. Give all the tables the same "
                "columns, in the same order. For other features, make another model."
            )
