"""Hashes what a jaxpr computes, and nothing about where or when it was traced."""

import dataclasses
import enum
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_xla._src.base import compat
from tff_xla._src.base.jaxprs import interpreter
from tff_xla._src.base.types import Jaxpr

# Parameters that say what an equation is called or where it runs, not what it computes.
_INCIDENTAL = re.compile(r"name|inline|.*(mesh|sharding|layout|device)s?")
# Primitives that a user's choice of function brings, and a release of JAX seldom does.
_NONLINEAR = re.compile(
    r"a?(sin|cos|tan)h?|abs|erfc?|exp|log|logistic|r?sqrt|sign|sort"
)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


class Fingerprint(NamedTuple):
    """Hashes of a computation, as hexadecimal strings.

    Attributes:
        digest: Covers the operations, and each constant in its place.
        operations: Covers the types and the operations. It can change with the release
            of JAX or of tff_xla.
        constants: Covers the set of the floats and arrays in each local computation,
            whatever their order and number, which seldom changes with a release.
        functions: Likewise covers the set of nonlinear functions, such as `tanh`.
    """

    digest: str
    operations: str
    constants: str
    functions: str


class Hasher:
    """Takes in jaxprs and plain values, in order. `printed` prints a symbolic size."""

    def __init__(self, printed: Callable[[Any], str] = str) -> None:
        self._printed = printed
        # Most nested jaxprs occur many times.
        self._inner = weakref.WeakKeyDictionary[Jaxpr, Hasher]()
        self._operations, self._values = hashlib.sha256(), hashlib.sha256()
        self._constants: set[bytes] = set()
        self._functions: set[str] = set()
        self._in_rule = False

    def result(self) -> Fingerprint:
        """Returns the hashes of all that it has taken in."""
        both = hashlib.sha256(self._operations.digest() + self._values.digest())
        constants = hashlib.sha256(b"".join(sorted(self._constants)))
        functions = hashlib.sha256(" ".join(sorted(self._functions)).encode())
        hashes = both, self._operations, constants, functions
        return Fingerprint(*(x.hexdigest() for x in hashes))

    def include(self, other: "Hasher", *, apart: bool = False) -> None:
        """Takes in all that `other` has. If `apart`, its constants keep their place."""
        self._operations.update(other._operations.digest())
        self._values.update(other._values.digest())
        self._functions |= other._functions
        place = f"{len(self._constants)}:".encode() if apart else b""
        self._constants |= {place + constant for constant in other._constants}

    def words(self, *words: object) -> None:
        """Takes in a part of the structure, as it prints."""
        self._operations.update(f"{words}".encode())

    def data(self, data: bytes | memoryview) -> None:
        """Takes in a constant that is no array."""
        digest = hashlib.sha256(data).digest()
        self._values.update(digest)
        self._constants.add(digest)

    def constant(self, value: Any) -> None:
        """Takes in the value of an array or a number."""
        if isinstance(value, jax.core.Tracer) or not np.size(value):
            return
        if isinstance(value, jax.Array) and jnp.issubdtype(
            value.dtype, jax.dtypes.prng_key
        ):
            value = compat.key_data(value)
        array = np.asarray(value)
        if array.dtype.hasobject:
            self.data(repr(array.tolist()).encode())
        elif array.ndim:
            self.data(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        else:
            self._number(array)

    def _number(self, array: np.ndarray) -> None:
        self._values.update(array.tobytes())
        # JAX's own code is full of integers, zeros and ones, which vary by release.
        inexact = jnp.issubdtype(array.dtype, jnp.inexact)
        if inexact and 0 < abs(number := array.item()) < np.inf and abs(number) != 1:
            self._constants.add(f"{number:.6e};".encode())

    def jaxpr(self, jaxpr: Jaxpr, consts: Sequence[object] | None = None) -> None:
        """Takes in a jaxpr. Without `consts`, it has its own."""
        jaxpr, own = compat.opened(jaxpr)
        numbers: dict[core.Var, int] = {}

        def atoms(atoms: Sequence[interpreter.Atom]) -> None:
            self.words(*map(atom, atoms))

        def atom(x: interpreter.Atom) -> object:
            if isinstance(x, core.Literal):
                self.constant(x.val)
                return self._type(x.aval)
            if x in numbers:
                return numbers[x]
            return numbers.setdefault(x, len(numbers)), self._type(x.aval)

        eqns, needed = _needed(jaxpr)
        for var, const in zip(
            jaxpr.constvars, own if consts is None else consts, strict=False
        ):
            if var in needed:
                self.constant(const)
        atoms([*filter(needed.__contains__, jaxpr.constvars), *jaxpr.invars])
        for eqn in eqns:
            atoms(eqn.invars)
            self._equation(eqn)
            atoms(eqn.outvars)
        atoms(jaxpr.outvars)

    def _equation(self, eqn: core.JaxprEqn) -> None:
        name = eqn.primitive.name
        self.words(name)
        if _NONLINEAR.fullmatch(name):
            self._functions.add(name)
        if name == compat.HIGH_LEVEL:
            self.jaxpr(compat.expansion_of(eqn))
        elif name in interpreter.CUSTOM_DERIVATIVES:
            self._parameter(eqn.params["call_jaxpr"])
            # A rule often calls its own function, whose rule is then not followed.
            if not self._in_rule and compat.has_users_rule(eqn):
                self._rule(eqn)
        else:
            for key in sorted(eqn.params):
                if not _INCIDENTAL.fullmatch(key):
                    self.words(key)
                    self._parameter(eqn.params[key])

    def _rule(self, eqn: core.JaxprEqn) -> None:
        """JAX keeps a custom derivative as Python code, so this traces it."""
        try:
            traced, consts = interpreter.pullback(eqn)
        except Exception:  # A rule may forbid derivatives.
            return
        rule = Hasher(self._printed)
        rule._in_rule = True
        rule.jaxpr(traced.jaxpr, consts)
        self.include(rule)

    def _parameter(self, value: Any) -> None:
        if _is_plain(value):
            self.words(value)
        elif isinstance(value, np.dtype):
            self.words(_name(value))
        elif hasattr(value, "eqns"):
            if value not in self._inner:
                inner = Hasher(self._printed)
                inner._inner, inner._in_rule = self._inner, self._in_rule
                inner.jaxpr(value)
                self._inner[value] = inner
            self.include(self._inner[value])
        elif isinstance(value, np.ndarray | jax.Array | float):
            self.constant(value)
        elif jax.export.is_symbolic_dim(value):
            self.words(self._printed(value))
        elif isinstance(value, bytes):
            self.data(value)
        elif isinstance(value, Mapping):
            self._parameter(sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, set | frozenset):
            self._parameter(sorted(value, key=str))
        elif isinstance(value, tuple | list):
            self.words(len(value))
            for part in value:
                self._parameter(part)
        elif isinstance(value, jax.core.AbstractValue):
            self.words(self._type(value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            self._parameter([getattr(value, f.name) for f in dataclasses.fields(value)])
        elif callable(value) and not isinstance(value, enum.Enum):
            self.words(getattr(value, "__qualname__", type(value).__name__))
        else:
            self.words(_ADDRESS.sub("", str(value)))

    def _type(self, aval: Any) -> list[object]:
        shape = getattr(aval, "shape", ())
        sizes = [n if type(n) is int else self._printed(n) for n in shape]
        return [_name(getattr(aval, "dtype", None)), *sizes]


def _needed(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], set[core.Var]]:
    """Returns the equations that a result or an effect needs, and what they read."""
    eqns, needed = [], {x for x in jaxpr.outvars if isinstance(x, core.Var)}
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars) or any(
            e.effects or not e.outvars for e in (eqn, *interpreter.nested(eqn))
        ):
            eqns.append(eqn)
            needed.update(x for x in eqn.invars if isinstance(x, core.Var))
    return eqns[::-1], needed


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, str)


_name = functools.cache(str)  # NumPy takes long to print a dtype.
