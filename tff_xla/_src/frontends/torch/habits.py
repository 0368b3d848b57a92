"""Refuses a loss that counts its calls, or takes a dict's columns by their order."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from tff_xla._src.frontends.torch import modules, watching


class Columns(dict[str, Any]):
    """A batch's dict. Clients need not agree on the order of its keys."""

    def values(self) -> NoReturn:
        raise watching.RefusedError(
            "The loss calls `values()` on the batch, but its columns have no fixed "
            f"order. Take them by name, as in `batch[{next(iter(self))!r}]`."
        )


def unordered(batch: Any) -> Any:
    """Returns the batch with `Columns` for each dict that has several."""
    if type(batch) is dict:
        kind = Columns if len(batch) > 1 else dict
        return kind((key, unordered(x)) for key, x in batch.items())
    return type(batch)(map(unordered, batch)) if type(batch) in (tuple, list) else batch


def without_counters(loss: Callable[..., Any], run: Callable[..., Any]) -> Any:
    """Returns `run`, which raises if it changes a number of `loss` once more."""
    changed: set[str] = set()

    def checked(*args: Any) -> Any:
        before, result = _numbers(loss), run(*args)
        for name, x in _numbers(loss).items():
            if x != before.get(name, x) and x == x:
                if name in changed:  # The first call may only set it up.
                    modules.refuse_change(f"`{name}` changes")
                changed.add(name)
        return result

    return checked


def _numbers(loss: Callable[..., Any]) -> dict[str, float]:
    """Returns those in its variables and attributes, and in their dicts and objects."""
    found: dict[str, Any] = {"self": getattr(loss, "__self__", loss)}
    with contextlib.suppress(TypeError, ValueError):  # It is no function, or not ready.
        variables = inspect.getclosurevars(loss)
        found |= {**variables.globals, **variables.nonlocals}
    for name, x in list(found.items()):
        own = x if isinstance(x, dict) else getattr(x, "__dict__", {})
        members = {**vars(type(x)), **own}
        found |= {f"{name}.{key}": member for key, member in members.items()}
    return {name: x for name, x in found.items() if type(x) in (int, float)}
