"""What a run is, so that it can tell its own checkpoints from another run's."""

import functools
import inspect
import json
import pathlib
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning._algorithms import Process, State
from tff_xla.learning._data.checksums import checksum
from tff_xla.learning._federated import PyTree, map_nodes, nodes
from tff_xla.learning._training import literals, named_arrays
from tff_xla.learning._training.cohorts import Cohorts

Identity = dict[str, Any]  # JSON.
Difference = tuple[str, str]  # Its name for `changed`, and a clause that describes it.

_TRACERS = ("jax", "optax", "flax", "keras", "equinox")  # Their code is in a round.
_ROUNDING = 2e-6  # Other devices draw the same initial weights up to this.


def of(process: Any, initial: PyTree, start: PyTree, cohorts: Cohorts) -> Identity:
    """Describes a run. `initial` is its process's first state, and `start` its own."""
    settings = {**getattr(process, "settings", {}), **cohorts.settings}
    literals.checked("setting", settings)
    inner = _processes(process)
    frozen = [{"frozen": x._model.frozen} for x in inner]
    return {
        "settings": _as_stored(settings | attributes(process)),
        "rounds": [x._fingerprint()._asdict() for x in inner],
        "versions": _versions(),
        "data": checksum(cohorts.population),
        "first state": _summary(_without_weights(initial)) | _summary(frozen),
        "start": start_of(start),
    }


def start_of(state: PyTree) -> dict[str, Any]:
    """Describes the state that a run starts from."""
    weights = map_nodes(
        lambda x: {"params": x.params, "model_state": x.model_state}, state, State
    )
    return {"round": int(getattr(state, "round", 0)), "weights": _summary(weights)}


def attributes(process: Any) -> dict[str, Any]:
    """Returns what can be told of a user's process: its class, numbers and strings."""
    if isinstance(process, Process):
        return {}
    found: dict[str, Any] = {"process": type(process).__qualname__}
    for name, value in getattr(process, "__dict__", {}).items():
        if isinstance(value, np.ndarray | jax.Array) and value.ndim:
            value = _summary(value) if _is_number(value) else None
        elif not _is_number(value) and not isinstance(value, str):
            continue
        found[f"process.{name}"] = value
    return found


def without_counters(identity: Identity, process: Any) -> Identity:
    """Leaves out the attributes that the run itself has changed."""
    now = _as_stored(attributes(process))
    settings = {
        name: value
        for name, value in identity["settings"].items()
        if not name.startswith("process.") or now.get(name) == value
    }
    return identity | {"settings": settings}


def differences(then: Identity, now: Identity) -> Iterator[Difference]:
    """Lists what is known to differ. An earlier release recorded only some settings."""
    for name, value in then["settings"].items():
        if (own := now["settings"].get(name, stored(None))) != value:
            if name == "checksum of the ids":
                yield "data", "its clients have other ids"
            else:
                yield name, f"its {name} is {_shown(value)}, not {_shown(own)}"
    if "rounds" not in then:
        return
    if then["data"] != now["data"]:
        yield "data", "its clients have other data"
    if cause := _round_difference(then, now):
        yield "round", cause
    elif names := _unlike(then["first state"], now["first state"]):
        yield "round", f"its process begins with another {names[0]}"
    if then["start"]["round"] == now["start"]["round"]:
        yield from start_differences(then["start"], now["start"])


def start_differences(
    then: dict[str, Any], now: dict[str, Any]
) -> Iterator[Difference]:
    """Compares two results of `start_of`."""
    if names := _unlike(then["weights"], now["weights"]):
        yield "weights", f"it started from other weights, at {names[0]}"


def is_unverified(then: Identity, now: Identity) -> bool:
    """Tells whether an upgrade keeps the rounds' operations from being compared."""
    return "rounds" not in then or then["rounds"] != now["rounds"]


def _round_difference(then: Identity, now: Identity) -> str | None:
    def differs(part: str) -> bool:
        return [x[part] for x in then["rounds"]] != [x[part] for x in now["rounds"]]

    upgraded = [
        name
        for name, old in then["versions"].items()
        if now["versions"].get(name, old) != old
    ]
    if upgraded and differs("constants"):
        return (
            "its round has other constants, such as a learning rate, which may also "
            f"come from the other version of {' and '.join(upgraded)}"
        )
    if upgraded or not differs("digest"):
        return None
    if differs("operations"):
        return "its loss, optimizers, steps or aggregator have other operations"
    return "its round has other constants, such as a learning rate"


def _processes(process: Any) -> list[Process]:
    """Returns the process, or those that a user's process has among its attributes."""
    if isinstance(process, Process):
        return [process]
    found: list[Any] = []
    for value in process.next, *getattr(process, "__dict__", {}).values():
        parts = value.values() if isinstance(value, dict) else value
        found += parts if isinstance(value, dict | list | tuple) else [value]
    owners = (x.__self__ if inspect.ismethod(x) else x for x in found)
    return [x for x in owners if isinstance(x, Process)]


def _without_weights(tree: PyTree) -> list[PyTree]:
    """Returns what a process has put in its first state, such as a clipping norm."""
    return [
        {
            "optimizer": x.optimizer,
            "aggregator": x.aggregator,
            "shared": x.shared,
            "clients": x.clients,
        }
        for x in nodes(tree, State)
    ]


def _summary(tree: PyTree) -> dict[str, list[float]]:
    """Returns a few numbers for each array, which rounding errors hardly change."""
    found = {}
    for name, array in named_arrays.flatten(tree).arrays:
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            found[name] = [0.0, zlib.crc32(array.astype(np.int64).tobytes())]
            continue
        x = (
            array.astype(complex if array.dtype.kind == "c" else float)
            .ravel()
            .view(float)
        )
        x = np.nan_to_num(x, copy=False, posinf=1, neginf=-1)
        # Its product with a unit vector, which sees a sign or an order too.
        direction = np.cos(np.arange(x.size)) / np.sqrt(max(x.size, 1))
        found[name] = [float(np.linalg.norm(x)), float(x @ direction)]
    return found


def _unlike(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"`{name.removeprefix('0/')}`"
        for name, old in then.items()
        if name in now and not np.allclose(old, now[name], 0, _ROUNDING * old[0])
    ]


def _is_number(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool
    return isinstance(value, int | float | complex)


def _as_stored(settings: Mapping[Any, Any]) -> dict[str, str]:
    """As text, so that a NaN equals itself."""
    return {str(k): stored(x) for k, x in settings.items()}


def stored(setting: object) -> str:
    """Returns the text by which a setting is compared."""
    whole = isinstance(setting, float) and setting.is_integer()
    return json.dumps(literals.encoded(int(setting) if whole else setting))  # type: ignore[call-overload]


def _shown(text: str) -> str:
    """A float32 is shown as it was written: 0.1, and not 0.10000000149011612."""
    setting = literals.decoded(json.loads(text))
    is_narrow = isinstance(setting, float) and float(np.float32(setting)) == setting
    return str(np.float32(setting)) if is_narrow else repr(setting)


def _versions() -> dict[str, str]:
    found = {
        name: getattr(sys.modules[name], "__version__", "")
        for name in _TRACERS
        if name in sys.modules
    }
    return found | {"tff_xla": _own_version()}


@functools.cache
def _own_version() -> str:
    """Returns a checksum of the source, since commits share a version number."""
    files = sorted(pathlib.Path(tff_xla.__file__).parent.rglob("*.py"))
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in files)):08x}"
