"""What a function's bytecode names, and whose code it is."""

import dataclasses
import dis
import sys
import types
import weakref
from collections.abc import Iterator, Mapping


@dataclasses.dataclass(frozen=True)
class Uses:
    """The names in a function and in those nested in it."""

    globals: frozenset[str]
    attributes: frozenset[str]  # With its strings, which `getattr` may get.
    assigned_globals: frozenset[str]
    assigned_cells: frozenset[str]


_LIBRARIES = (dis.__file__.removesuffix("dis.py"), __file__.rpartition("_src")[0])
_uses = weakref.WeakKeyDictionary[types.CodeType, Uses]()


def uses(code: types.CodeType) -> Uses:
    """Reads `code`, once."""
    if code not in _uses:
        ops = [op for op in _instructions(code) if isinstance(op.argval, str)]

        def named(*kinds: str) -> frozenset[str]:
            return frozenset(op.argval for op in ops if op.opname in kinds)

        _uses[code] = Uses(
            named("LOAD_GLOBAL", "LOAD_NAME"),
            named("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST"),
            named("STORE_GLOBAL", "DELETE_GLOBAL"),
            named("STORE_DEREF", "DELETE_DEREF"),
        )
    return _uses[code]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def package(module: Mapping[str, object]) -> str:
    """Returns the top package of the module that has these globals."""
    return str(module.get("__name__")).partition(".")[0]


def module_of(cls: type) -> Mapping[str, object]:
    """Returns the globals of the module that defines a class."""
    name = str(cls.__module__)
    return getattr(sys.modules.get(name), "__dict__", {"__name__": name})


def is_users(module: Mapping[str, object], home: str) -> bool:
    """Tells a user's module from a library's. The module `home` may be installed."""
    name, file = package(module), module.get("__file__")
    if name in ("jax", "jaxlib", "tff_xla"):
        return False
    if module.get("__name__") == home:
        return True
    if file is None:  # A notebook, or a built-in module.
        return name not in sys.stdlib_module_names
    return is_users_file(str(file))


def is_users_file(file: str) -> bool:
    """Tells a user's file from one that is installed, or is tff_xla's own."""
    return bool(file) and "-packages" not in file and not file.startswith(_LIBRARIES)
