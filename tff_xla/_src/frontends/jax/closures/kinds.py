"""How to read the parts of each kind of Python object, and to copy it with others."""

import argparse
import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Set
from types import CellType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from tff_xla._src.base import compat
from tff_xla._src.frontends.jax.closures import code

# A name for a variable or an attribute, a position for an item, or else a pair.
Parts = dict[Any, Any]
T = TypeVar("T")
CLASS = "__class__"

_JITTED = type(jax.jit(abs))
_CONTAINERS = (list, set, dict, collections.OrderedDict, collections.defaultdict)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_REFLECTION = frozenset({"__dict__", "getattr", "vars"})


class Kind(Generic[T]):
    """A copy is made in two steps, so that it can be among its own parts."""

    mutable = True

    def read(self, value: T, names: Set[str]) -> Parts:
        """Returns the parts that code which uses the attributes `names` can reach."""
        raise NotImplementedError

    def needs(self, key: object) -> bool:
        """Tells whether `make` needs this part."""
        return not self.mutable

    def make(self, value: T, parts: Parts) -> T:
        raise NotImplementedError

    def fill(self, copy: T, parts: Parts) -> None:
        """Gives the copy the rest."""


class Cell(Kind[CellType]):
    def read(self, value: CellType, names: Set[str]) -> Parts:
        try:
            return {(): value.cell_contents}
        except ValueError:  # It has no value yet.
            return {}

    def make(self, value: CellType, parts: Parts) -> CellType:
        return CellType()

    def fill(self, copy: CellType, parts: Parts) -> None:
        if parts:
            copy.cell_contents = parts[()]


class _Globals(dict[str, Any]):
    """Names that were not recorded are looked up when they are used."""

    live: dict[str, object]

    def __missing__(self, name: str) -> object:
        return self.live[name]


@dataclasses.dataclass
class Function(Kind[FunctionType]):
    """Of a library's function only the closure is read, which may hold a user's."""

    users: bool

    def read(self, value: FunctionType, names: Set[str]) -> Parts:
        uses = code.uses(value.__code__)
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts: Parts = {("cell", name): cell for name, cell in cells}
        if self.users:
            for name in uses.globals:
                with contextlib.suppress(KeyError):
                    parts[name] = value.__globals__[name]
        if "super" in uses.globals:  # With a subclass it would find this method again.
            for name in (CLASS, *value.__qualname__.split(".")[-2:-1]):
                parts.pop(name, None)
                parts.pop(("cell", name), None)
        parts |= {("default", i): x for i, x in enumerate(value.__defaults__ or ())}
        keywords = value.__kwdefaults__ or {}
        return parts | {("keyword", name): x for name, x in keywords.items()}

    def needs(self, key: Any) -> bool:
        return key[0] == "cell"

    def make(self, value: FunctionType, parts: Parts) -> FunctionType:
        module = names = value.__globals__
        if self.users:
            names = _Globals({k: module[k] for k in [*module] if k.startswith("__")})
            # `pdb` skips `__missing__` on the globals, but not on the builtins.
            names["__builtins__"] = fallback = _Globals(vars(builtins))
            names.live = fallback.live = module
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closure = tuple(parts.get(("cell", name), cell) for name, cell in cells)
        copy = FunctionType(value.__code__, names, value.__name__, None, closure)
        for name in ("__annotations__", "__dict__", "__doc__", "__module__"):
            setattr(copy, name, getattr(value, name))
        return copy

    def fill(self, copy: FunctionType, parts: Parts) -> None:
        copy.__defaults__ = tuple(_group(parts, "default").values()) or None
        copy.__kwdefaults__ = _group(parts, "keyword") or None
        copy.__globals__.update({k: x for k, x in parts.items() if isinstance(k, str)})


class Jitted(Kind[Callable[..., object]]):
    mutable = False

    def read(self, value: Callable[..., object], names: Set[str]) -> Parts:
        return {(): compat.jitted_function(value)}

    def make(self, value: Callable[..., object], parts: Parts) -> Callable[..., object]:
        fn = parts[()]  # JAX keeps traces by function, so it gets a new one.
        fresh = functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))
        return compat.jit_like(value, fresh)


class Partial(Kind[functools.partial]):
    mutable = False

    def read(self, value: functools.partial, names: Set[str]) -> Parts:
        keywords = {("keyword", name): x for name, x in value.keywords.items()}
        return dict(enumerate([value.func, *value.args])) | keywords

    def make(self, value: Any, parts: Parts) -> functools.partial:
        copy = type(value)(*_items(parts), **_group(parts, "keyword"))
        copy.__dict__ = vars(value) | vars(copy)
        return copy


@dataclasses.dataclass
class Wrapper(Kind[object]):
    """A method or a descriptor, which its type makes from these attributes."""

    fields: tuple[str, ...]
    mutable = False

    def read(self, value: object, names: Set[str]) -> Parts:
        return dict(enumerate(getattr(value, name) for name in self.fields))

    def make(self, value: object, parts: Parts) -> object:
        if isinstance(value, types.BuiltinMethodType):
            return getattr(parts[0], value.__name__)
        return type(value)(*parts.values())


class Tuple(Kind[tuple[object, ...]]):
    mutable = False

    def read(self, value: tuple[object, ...], names: Set[str]) -> Parts:
        return {CLASS: type(value), **dict(enumerate(value))}

    def make(self, value: tuple[object, ...], parts: Parts) -> tuple[object, ...]:
        return tuple.__new__(type(value), _items(parts))


class Array(Kind[np.ndarray]):
    """A NumPy array is recorded as a copy of its bytes, so that writes are noticed."""

    def read(self, value: np.ndarray, names: Set[str]) -> Parts:
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {(value.dtype, value.shape): bytearray(data)}

    def needs(self, key: object) -> bool:
        return True

    def make(self, value: np.ndarray, parts: Parts) -> np.ndarray:
        [((dtype, shape), data)] = parts.items()
        return np.ndarray(shape, dtype, data)


class Module(Kind[ModuleType]):
    def read(self, value: ModuleType, names: Set[str]) -> Parts:
        return {name: vars(value)[name] for name in vars(value).keys() & names}

    def make(self, value: ModuleType, parts: Parts) -> ModuleType:
        copy = ModuleType(value.__name__)
        vars(copy)["__getattr__"] = functools.partial(getattr, value)
        return copy

    def fill(self, copy: ModuleType, parts: Parts) -> None:
        vars(copy).update(parts)


@dataclasses.dataclass
class Class(Kind[type]):
    """A class is copied as a subclass.

    A pytree class is not `copyable`: JAX would take the subclass for another type.
    """

    copyable: bool

    def read(self, value: type, names: Set[str]) -> Parts:
        def is_used(name: str, member: object) -> bool:
            if name in ("__init__", "__post_init__", "__new__"):
                return self.copyable and isinstance(member, FunctionType)
            if name.startswith("__") or name == "setup":  # Python or Flax calls it.
                return isinstance(member, FunctionType)
            return name in names

        parts: Parts = {k: x for k, x in vars(value).items() if is_used(k, x)}
        return parts | dict(enumerate(value.__bases__))

    def needs(self, key: object) -> bool:
        return isinstance(key, int)

    def make(self, value: type, parts: Parts) -> type:
        copied = [base for base in parts.values() if base not in value.__bases__]
        members = {"__module__": value.__module__, "__slots__": ()}
        return type(value)(value.__name__, (value, *copied), members)

    def fill(self, copy: type, parts: Parts) -> None:
        for name, member in parts.items():
            if isinstance(name, str):
                type.__setattr__(copy, name, member)


@dataclasses.dataclass
class Instance(Kind[object]):
    """An object with attributes, items or both."""

    base: Any  # The built-in class that lays it out.
    whole: bool  # Whether a library may read attributes that no user's code names.

    @property
    def has_items(self) -> bool:
        return self.base in _CONTAINERS

    def read(self, value: object, names: Set[str]) -> Parts:
        parts = attributes(value)
        if not self.whole and not names & _REFLECTION:
            parts = {name: parts[name] for name in parts.keys() & names}
        items: Any = ()
        if issubclass(self.base, dict):
            items = [x for pair in self.base.items(value) for x in pair]
        elif self.has_items:
            items = self.base.__iter__(value)
        return {**parts, CLASS: type(value), **dict(enumerate(items))}

    def needs(self, key: object) -> bool:
        return key == CLASS

    def make(self, value: object, parts: Parts) -> object:
        copy = self.base.__new__(parts.get(CLASS, type(value)))
        if getattr(value, "__dict__", None) is value:  # Its items are its attributes.
            object.__setattr__(copy, "__dict__", copy)
        return copy

    def fill(self, copy: object, parts: Parts) -> None:
        cls: Any = type(copy)
        items, slots = _items(parts), _slots(cls)
        if issubclass(self.base, dict):
            for key, item in zip(items[::2], items[1::2], strict=True):
                self.base.__setitem__(copy, key, item)
        elif self.has_items:
            self.base.__init__(copy, items)
        for name, part in parts.items():
            if name in slots:
                slots[name].__set__(copy, part)
            elif isinstance(name, str) and name != CLASS:
                vars(copy)[name] = part


WITH_ATTRIBUTES = (Class, Instance, Module)
_WRAPPERS = {
    types.MethodType: Wrapper(("__func__", "__self__")),
    staticmethod: Wrapper(("__func__",)),
    classmethod: Wrapper(("__func__",)),
    property: Wrapper(("fget", "fset", "fdel")),
}


def of(value: Any, home: str) -> Kind | None:
    """Returns the kind of `value`, or `None` if it is constant or cannot be copied."""
    cls: Any = type(value)
    if cls in (int, float, str, bytes, bytearray, bool, types.NoneType):
        return None
    if cls is CellType:
        return Cell()
    if cls is FunctionType:
        return Function(code.is_users(value.__globals__, home))
    if cls is _JITTED:
        return Jitted()
    if cls in (functools.partial, jax.tree_util.Partial):
        return Partial()
    if cls is types.BuiltinMethodType:
        has_parts = isinstance(value.__self__, (*_CONTAINERS, np.ndarray))
        return Wrapper(("__self__",)) if has_parts else None
    if cls in _WRAPPERS:
        return _WRAPPERS[cls]
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return Tuple()
    if cls is np.ndarray:
        return None if value.dtype.hasobject else Array()
    if cls is ModuleType:
        return Module() if code.is_users(vars(value), home) else None
    if issubclass(cls, type):
        if not code.is_users(code.module_of(value), home):
            return None
        fixed = issubclass(value, tuple | enum.Enum | BaseException)
        return Class(not fixed and not jax.tree_util.is_tree_node(value))
    return _instance(value, home)


def _instance(value: object, home: str) -> Instance | None:
    cls = type(value)
    base = next(filter(_lays_out, cls.__mro__))
    if base not in (object, types.SimpleNamespace, *_CONTAINERS):
        return None
    # An object with `__del__` is not copied, since deleting the copy could release a
    # file or a lock that the original still uses.
    if hasattr(cls, "__del__") or issubclass(cls, enum.Enum | jax.core.Tracer):
        return None
    module = code.module_of(cls)
    if code.package(module) == "tff_xla":
        return None
    whole = (
        base in _CONTAINERS
        or hasattr(cls, "keys")
        or hasattr(cls, "__dataclass_fields__")
        or jax.tree_util.is_tree_node(cls)
        or "__wrapped__" in attributes(value)
    )
    if code.is_users(module, home):
        return Instance(base, whole or hasattr(cls, "__getattr__"))
    return Instance(base, whole) if whole or issubclass(cls, _NAMESPACES) else None


def _lays_out(cls: type) -> bool:
    new = vars(cls).get("__new__")
    return cls in _CONTAINERS or isinstance(new, types.BuiltinMethodType)


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__[-2::-1]
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
        and name not in ("__dict__", "__weakref__")
    }


def attributes(value: object) -> Parts:
    """Reads them without running any code of the object's."""
    found: Parts = {}
    if type(value) in (list, dict, set):
        return found
    with contextlib.suppress(AttributeError):
        if (own := object.__getattribute__(value, "__dict__")) is not value:
            found |= own
    cls: Any = type(value)
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def _items(parts: Parts) -> list[Any]:
    return [part for key, part in parts.items() if isinstance(key, int)]


def _group(parts: Parts, tag: str) -> Parts:
    return {k[1]: x for k, x in parts.items() if isinstance(k, tuple) and k[0] == tag}
