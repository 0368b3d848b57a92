"""What a run is, so that it can tell its own checkpoints from another run's."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import json
import pathlib
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import tff_xla
from tff_xla.learning._aggregators import ledger
from tff_xla.learning._algorithms import Process, State
from tff_xla.learning._data.checksums import checksum
from tff_xla.learning._federated import PyTree, map_nodes, nodes
from tff_xla.learning._training import literals, rounds, summaries
from tff_xla.learning._training.cohorts import Cohorts

Identity = dict[str, Any]  # JSON.
Difference = tuple[str, str]  # Its name for `changed`, and a clause that describes it.

_TRACERS = ("jax", "optax", "flax", "keras", "equinox")  # Their code is in a round.
_NAMESPACES = argparse.Namespace, types.SimpleNamespace
_CHANGES = "its own to change"  # In place of an attribute that the run itself changes.
_LONG = 80  # A longer attribute is recorded by its checksum.


def of(process: Any, initial: PyTree, cohorts: Cohorts) -> Identity:
    """Describes a run, apart from its start. `initial` is its process's first state."""
    inner, settings = _processes(process), dict(getattr(process, "settings", {}))
    for i, held in enumerate(inner if inner != [process] else ()):
        settings |= {f"{name} in process {i}": x for name, x in held.settings.items()}
    literals.checked("setting", settings := settings | cohorts.settings)
    frozen = [{"frozen": x._model.frozen} for x in inner]
    return {
        "settings": {str(k): stored(x) for k, x in settings.items()}
        | _attributes(process),
        "rounds": [x._fingerprint()._asdict() for x in inner],
        "versions": _versions(),
        "data": checksum(cohorts.population),
        "first state": summaries.of(kept_by(initial)) | summaries.of(frozen),
    }


def kept_by(tree: PyTree) -> list[dict[str, PyTree]]:
    """Returns the parts of each `State` in which a process may keep its arguments."""
    names = "optimizer", "aggregator", "shared", "clients"
    return [{k: getattr(x, k) for k in names} for x in nodes(tree, State)]


def start_of(state: PyTree, *, is_given: bool) -> dict[str, Any]:
    """Describes a run's first state if it `is_given`, and otherwise its weights."""

    def parts(x: State) -> dict[str, PyTree]:
        more = {"optimizer": x.optimizer, "shared": x.shared}
        more["ledger"] = x.ledger and ledger.entries_of(x.ledger)
        return {"params": x.params, "model_state": x.model_state} | (
            more if is_given else {}
        )

    arrays = summaries.of(map_nodes(parts, state, State))
    return {"round": rounds.had_by(state), "arrays": arrays}


def _attributes(process: Any) -> dict[str, str]:
    """Returns what can be told of a user's process: its class and its plain data."""
    if isinstance(process, Process):
        return {}
    found = {"process": stored(type(process).__qualname__)}
    for name, value in getattr(process, "__dict__", {}).items():
        is_config = dataclasses.is_dataclass(value) or isinstance(value, _NAMESPACES)
        with contextlib.suppress(TypeError):
            text = stored(vars(value) if is_config else value)
            short = stored(f"one with the checksum {zlib.crc32(text.encode())}")
            found[f"process.{name}"] = text if len(text) < _LONG else short
    found.pop("process.settings", None)
    return found


def without_counters(identity: Identity, process: Any) -> Identity:
    """Marks the attributes that the run itself has changed, which are not compared."""
    now, settings = _attributes(process), dict(identity["settings"])
    for name in settings.keys() | now.keys():
        if name.startswith("process.") and now.get(name) != settings.get(name):
            settings[name] = _CHANGES
    return identity | {"settings": settings}


def differences(then: Identity, now: Identity) -> Iterator[Difference]:
    """Lists what is known to differ."""
    # Another release may have had fewer settings.
    is_comparable = "rounds" in then and not _upgraded(then, now)
    for name in then["settings"] | (now["settings"] if is_comparable else {}):
        old, new = (x["settings"].get(name, stored(None)) for x in (then, now))
        if old in (new, _CHANGES):
            continue
        if name == "checksum of the ids":
            yield "data", "its clients have other ids"
        else:
            yield name, f"its {name} is {_shown(old)}, not {_shown(new)}"
    if "rounds" not in then:
        return
    if then["data"] != now["data"]:
        yield "data", "its clients have other data"
    if cause := _round_difference(then, now):
        yield "round", cause
    elif names := summaries.unlike(then["first state"], now["first state"]):
        yield "round", f"its process begins with another `{names[0].partition('/')[2]}`"


def is_unverified(then: Identity, now: Identity) -> bool:
    """Tells whether an upgrade keeps the rounds' operations from being compared."""
    return "rounds" not in then or then["rounds"] != now["rounds"]


def _upgraded(then: Identity, now: Identity) -> list[str]:
    return [
        k for k, old in then["versions"].items() if now["versions"].get(k, old) != old
    ]


def _round_difference(then: Identity, now: Identity) -> str | None:
    def differs(part: str) -> bool:
        return [x[part] for x in then["rounds"]] != [x[part] for x in now["rounds"]]

    if upgraded := " and ".join(_upgraded(then, now)):
        if not (parts := [*filter(differs, ("constants", "functions"))]):
            return None
        return (
            f"its round has other {' and '.join(parts)}, which may also come from the "
            f"other version of {upgraded}"
        )
    if not differs("digest"):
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
