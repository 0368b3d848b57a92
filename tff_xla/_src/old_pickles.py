"""Opens the pickle formats 1 and 2, which named private classes and their attributes.

Each module that they name gets a stand-in for each such class. A stand-in holds the old
attributes, and those that users get then become today's objects by way of the format 3.
`tff_xla.learning` does the like for its own classes in `_old_formats/`.
"""

import dataclasses
import functools
import sys
import types
from typing import Any

import jax
import numpy as np

from tff_xla._src import pickles
from tff_xla._src.base import errors
from tff_xla._src.values import structures

_MODULES = """
    client_data.client_values client_data.per_client client_data.population errors
    explain.report explaining.report frontends.jax.closures.snapshots
    leaves.jax.closures.snapshots lowering.client_inputs lowering.feeds lowering.sealing
    padding.values runtime.clients runtime.joined runtime.population runtime.results
    sequences.columns sequences.crossing sequences.listed sequences.pytrees
    structures.mismatch to_jax.packed traceable.packed
"""
# What the format 2 called the classes and the attributes of the format 1.
_RENAMED = {
    "Known": "Static",
    "OnDevice": "DeviceData",
    "OnHost": "HostData",
    "Pool": "RaggedInput",
    "Selected": "CohortView",
    "Table": "StackedSequence",
    "_atoms": "_flat_values",
    "_spec": "_type_spec",
    "stock": "population_data",
}
# The forms in which a result at the clients held its values.
_PARTS = {"CohortView", "DeviceData", "HostData", "Joined"}
_PARTS |= {"Listed", "StackedSequence", "Static"}


def install() -> None:
    """Makes the old modules of `tff_xla._src` importable."""
    for path in _MODULES.split():
        name = "tff_xla._src"
        for part in path.split("."):
            name += f".{part}"
            module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module)["__getattr__"] = _find


@jax.tree_util.register_dataclass  # The treedef of a `StackedSequence` names it.
@dataclasses.dataclass
class _Padded:
    data: Any
    sizes: Any
    dims: Any = dataclasses.field(metadata={"static": True})


def _convert(old: Any, state: dict[str, Any]) -> None:
    """The `__setstate__` of a stand-in, which is named as its class in the format 2."""
    fields = {_RENAMED.get(name, name): x for name, x in state.items()}
    if (kind := type(old).__name__) in _PARTS:
        vars(old).update(fields)
        return
    if kind == "ClientValues":
        flat = list(map(_flat_value, fields["_flat_values"]))
        member, count = fields["_type_spec"], fields["_count"]
        fields = {"member": member, "flat": flat, "count": count}
    elif kind == "Explanation":
        fields = {"blocks": fields["_blocks"], "memory": fields["memory"]}
    # `pickle` has made the object already, so it is changed in place.
    new = pickles.from_pickled(3, kind, fields)
    vars(old).update(vars(new))
    object.__setattr__(old, "__class__", type(new))


@functools.cache
def _find(name: str) -> object:
    name = _RENAMED.get(name, name)
    if name in _PARTS or name in pickles.CLASSES:
        base = pickles.CLASSES.get(name, object)
        return type(name, (base,), {"__setstate__": _convert})
    if name == "_UnknownClientError":
        return pickles.error_class(name, (KeyError, IndexError))
    if name in sys.modules["tff_xla"].__all__:
        return getattr(sys.modules["tff_xla"], name)
    if name.endswith("Error"):
        return getattr(structures if name == "MismatchError" else errors, name)
    if name == "Padded":
        return _Padded
    raise AttributeError(name)


def _flat_value(old: Any) -> tuple[str, Any]:
    """Returns a flat value of a result at the clients as the format 3 has it."""
    match type(old).__name__:
        case "DeviceData":
            return "each", [_read(old.value, row) for row in old.places]
        case "CohortView":
            return "each", _on_host(old.population_data, old.clients)
        case "HostData":
            count = len(old.parts[0] if old._lengths is None else old._lengths)
            return "each", _on_host(old, range(count))
    return "all", _read(old)


def _on_host(data: Any, clients: Any) -> list[Any]:
    """Each part lists the arrays of the first client, then the second's, and so on."""

    def array(part: Any, i: int) -> Any:
        if type(part).__name__ != "Joined":
            return part[i]
        rows = part._rows[part._ends[i] - part.sizes[i] : part._ends[i]]
        return rows if part._rank else rows.reshape(())

    if data._lengths is None:
        return [array(data.parts[0], i) for i in clients]
    ends = np.cumsum(data._lengths)
    spans = (range(ends[i] - data._lengths[i], ends[i]) for i in clients)
    return [[tuple(array(p, i) for p in data.parts) for i in span] for span in spans]


def _read(old: Any, *row: int) -> Any:
    """Returns a value without its padding; of stacked values, the one in `row`."""
    match type(old).__name__:
        case "Static":
            return old.value
        case "Listed" | "Unrolled":
            return [tuple(_read(x, *row) for x in parts) for parts in old.elements]
        case "StackedSequence":
            stacks = old.tree.unflatten([_read(x, *row) for x in old.arrays])
            places = range(_read(old.length, *row))
            return [tuple(_read(x, i) for x in stacks) for i in places]
        case "_Padded":
            sizes = (None if x is None else _read(x, *row) for x in old.sizes)
            return _read(old.data, *row)[tuple(map(slice, sizes))]
    index: Any = *row, ...  # The dots keep a scalar an array.
    return np.asarray(old)[index]
