"""Pickles the private objects that users get as plain data, so that classes may move.

Such a pickle is a call of `tff_xla.from_pickled` with a format number, the name of a
kind of object, and its fields. To rename a field or change its meaning, raise `FORMAT`
and convert the earlier fields in `from_pickled`.
"""

import copyreg
import functools
import pickle
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base.jaxprs.fingerprints import Fingerprint
from tff_xla._src.compiler.lowering import RaggedInput
from tff_xla._src.entry_points.explain.report import Block, Explanation
from tff_xla._src.entry_points.to_jax.packed import Packed
from tff_xla._src.passes.padding import Dim
from tff_xla._src.runtime.client_data import per_client
from tff_xla._src.runtime.client_data.client_values import ClientValues
from tff_xla._src.runtime.devices import multihost
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import Listed, columns, pytrees

FORMAT = 3  # The formats 1 and 2 named private classes; `old_pickles.py` reads them.

# The kinds of objects. A dataclass or a named tuple is stored as its fields.
CLASSES: dict[str, type] = {
    "Block": Block,
    "ClientValues": ClientValues,
    "Column": columns.Column,
    "Dim": Dim,
    "Explanation": Explanation,
    "Fingerprint": Fingerprint,
    "Packed": Packed,
    "RaggedInput": RaggedInput,
    "Unrolled": pytrees.Unrolled,
}


def from_pickled(format: int, kind: str, fields: dict[str, Any]) -> Any:
    """Rebuilds a result, packed data or the like. `pickle` calls this; you need not.

    Args:
        format: The number of the pickle's format.
        kind: What was pickled.
        fields: Its contents.

    Returns:
        The object.

    Examples:
        >>> import pickle
        >>> pickle.loads(pickle.dumps(tff_xla.pack([1, 2], np.int32)))
        <2 packed clients of type int32>
    """
    if format > FORMAT:
        raise ValueError(
            f"The pickle has the format {format}, and this tff_xla reads those up to "
            f"{FORMAT}. Upgrade tff_xla."
        )
    if kind == "Error":
        return error_class(fields["name"], fields["bases"])(fields["text"])
    return (_client_values if kind == "ClientValues" else CLASSES[kind])(**fields)


def install() -> None:
    """Tells `pickle` how to store each private class, and each private exception."""
    for kind, cls in CLASSES.items():
        copyreg.pickle(cls, functools.partial(_reduce, kind))
    errors = [Exception]
    for error in errors:
        errors += error.__subclasses__()
        if error.__module__.startswith("tff_xla._src."):
            copyreg.pickle(error, _reduce_error)


def _call(kind: str, /, **fields: object) -> tuple[Any, ...]:
    return from_pickled, (FORMAT, kind, fields)


def _reduce(kind: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, ClientValues):
        return _reduce_client_values(value)
    if isinstance(value, Explanation):
        return _call(kind, blocks=value._blocks, memory=value.memory)
    return _call(kind, **{name: getattr(value, name) for name in value.__match_args__})


def _reduce_client_values(values: ClientValues) -> tuple[Any, ...]:
    """Stores each flat value as `("each", members)`, or as `("all", one_value)`."""
    try:
        pickle.dumps(values._type_spec)
    except (pickle.PicklingError, AttributeError):
        # The type has a class that was made at run time, as that of a PRNG key has.
        return list, (list(values),)
    flat = [
        ("each", _members(x))
        if isinstance(x, per_client.PerClient)
        else ("all", _plain(x))
        for x in values._flat_values
    ]
    return _call("ClientValues", member=values._type_spec, flat=flat, count=len(values))


def _members(value: per_client.PerClient) -> np.ndarray | list[Any]:
    if isinstance(value, per_client.DeviceData) and isinstance(value.value, jax.Array):
        return multihost.fetch(value.value)[value.places]  # Far faster than a list.
    return [_plain(value.member(client)) for client in range(len(value))]


def _plain(value: Any) -> Any:
    """Returns a sequence as a list with a tuple of arrays for each element."""
    return list(map(tuple, value.elements)) if isinstance(value, Listed) else value


def _client_values(
    member: fl.Type, flat: list[tuple[str, Any]], count: int
) -> ClientValues:
    def restored(type_spec: fl.Type, held_by: str, stored: Any) -> per_client.PlanValue:
        wrap: Any = Listed if isinstance(type_spec, fl.SequenceType) else lambda x: x
        if held_by == "all":
            return wrap(stored)
        return per_client.HostData.of(type_spec, list(map(wrap, stored)))

    pairs = zip(structures.flat_types(member), flat, strict=True)
    return ClientValues(member, [restored(t, *x) for t, x in pairs], count)


def _reduce_error(error: Exception) -> tuple[Any, ...]:
    cls = type(error)
    bases = tuple(x for x in cls.__mro__[:-1] if x.__module__ == "builtins")
    notes = {"__notes__": error.__notes__} if hasattr(error, "__notes__") else None
    return *_call("Error", name=cls.__name__, bases=bases, text=str(error)), notes


@functools.cache
def error_class(name: str, bases: tuple[type, ...]) -> type:
    """Returns an exception class that each `except` for one of `bases` catches."""
    # A `KeyError` would put its message in quotes.
    return type(
        name, bases, {"__str__": Exception.__str__, "__reduce__": _reduce_error}
    )
