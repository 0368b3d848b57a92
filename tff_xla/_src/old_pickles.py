"""Lets `pickle` find what earlier releases stored under other private names.

A pickle names each object's module and class, and its attributes. For each module that
is gone, an empty one is installed, which looks its names up in their new places.
"""

import functools
import pkgutil
import sys
import types

# For each module that is gone and held a part of a result or a model, the place of each
# name that is not public. Add to it when you move or rename such a class.
_MOVED: dict[str, dict[str, str]] = {
    "explaining.report": {
        "Block": "entry_points.explain.report:Block",
        "Explanation": "entry_points.explain.report:Explanation",
    },
    "leaves.jax.closures.snapshots": {},
    "lowering.feeds": {
        "Pool": "compiler.lowering:RaggedInput",
        "Slotted": "compiler.lowering:StackedInput",
    },
    "lowering.sealing": {
        "Known": "values.sequences.pytrees:Static",
        "Unrolled": "values.sequences.pytrees:Unrolled",
    },
    "padding.values": {
        "Dim": "passes.padding.values:Dim",
        "Padded": "passes.padding.values:Padded",
    },
    "runtime.clients": {
        "OnDevice": "runtime.client_data.per_client:DeviceData",
        "OnHost": "runtime.client_data.per_client:HostData",
        "Selected": "runtime.client_data.per_client:CohortView",
    },
    "runtime.joined": {"Joined": "runtime.client_data.per_client:Joined"},
    "runtime.results": {
        "ClientValues": "runtime.client_data.client_values:ClientValues"
    },
    "sequences.columns": {"Column": "values.sequences.columns:Column"},
    "sequences.crossing": {"Table": "values.sequences.pytrees:StackedSequence"},
    "traceable.packed": {"Packed": "entry_points.to_jax.packed:Packed"},
}
_ATTRIBUTES = {  # Their old names, and their new ones.
    "_atoms": "_flat_values",
    "_spec": "_type_spec",
    "spec": "type_spec",
    "stock": "population_data",
}


def install() -> None:
    """Makes the old modules of `tff_xla._src` importable."""
    for path, places in _MOVED.items():
        name = "tff_xla._src"
        for part in path.split("."):
            name += f".{part}"
            module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module)["__getattr__"] = functools.partial(_find, places)


def _find(places: dict[str, str], name: str) -> object:
    if name in places:
        cls = pkgutil.resolve_name(f"tff_xla._src.{places[name]}")
        return cls if name == "Padded" else _renaming(cls)  # A treedef names it.
    if name in sys.modules["tff_xla"].__all__:
        return getattr(sys.modules["tff_xla"], name)
    raise AttributeError(name)


@functools.cache
def _renaming(cls: type) -> type:
    """Returns a class whose objects become those of `cls` when they are unpickled."""

    def restore(self: object, state: dict[str, object]) -> None:
        object.__setattr__(self, "__class__", cls)
        vars(self).update({_ATTRIBUTES.get(key, key): x for key, x in state.items()})

    return type(cls.__name__, (cls,), {"__setstate__": restore})
