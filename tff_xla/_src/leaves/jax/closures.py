"""Fixes what a function's free names refer to, as tracing at definition does in TFF.

A leaf is traced again for each call's shapes. By then a loop variable such as a
learning rate has moved on.
"""

import builtins
import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any


class _Globals(dict[str, Any]):
    """Names that were not defined yet are looked up when they are used."""

    live: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.live[name]


def frozen(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Copies `fn`, and the functions of its module that it names, with their bindings.

    Objects are not copied, and a name that the function assigns to stays shared.
    """
    if isinstance(fn, functools.partial):
        return functools.partial(frozen(fn.func), *fn.args, **fn.keywords)
    return _copy(fn, getattr(fn, "__globals__", None), {})


def _copy(value: Any, module: Any, copies: dict[Any, Any]) -> Any:
    if not isinstance(value, types.FunctionType) or value.__globals__ is not module:
        return value
    if value in copies:
        return copies[value]
    code, ops = value.__code__, list(_instructions(value.__code__))
    if any(op.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for op in ops):
        return value
    assigned = {op.argval for op in ops if op.opname in ("STORE_DEREF", "DELETE_DEREF")}
    old = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
    empty = types.CellType()  # A cell equals it only if it is empty too.
    new = {
        n: types.CellType() for n, c in old.items() if n not in assigned and c != empty
    }
    names = _Globals({key: module[key] for key in module if key.startswith("__")})
    # `pdb` skips `__missing__` on the globals, but not on the builtins.
    names["__builtins__"] = fallback = _Globals(vars(builtins))
    names.live = fallback.live = module
    closure = tuple((old | new).values())
    copy = types.FunctionType(code, names, value.__name__, value.__defaults__, closure)
    copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
    copies[value] = copy  # Before its bindings, which may refer to it.
    for name, cell in new.items():
        cell.cell_contents = _copy(old[name].cell_contents, module, copies)
    for op in ops:
        if op.opname == "LOAD_GLOBAL" and op.argval in module:
            names[op.argval] = _copy(module[op.argval], module, copies)
    return copy


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
