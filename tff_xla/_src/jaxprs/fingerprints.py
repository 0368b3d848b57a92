"""Hashes what a jaxpr computes, and nothing about where or when it was traced."""

import dataclasses
import enum
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_xla._src import compat
from tff_xla._src.jaxprs import interpreter
from tff_xla._src.types import Jaxpr

# Parameters that say what an equation is called or where it runs, not what it computes.
_INCIDENTAL = re.compile(r"name|inline|.*(mesh|sharding|layout|device)s?")
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Fingerprint(NamedTuple):
    """Hashes of a computation, as hexadecimal strings.

    Attributes:
        digest: Covers the operations, and each constant in its place.
        operations: Covers the types and the operations. It can change with the release
            of JAX or of tff_xla.
        constants: Covers the set of the floats and arrays in it, whatever their order
            and number, which seldom changes with a release.
    """

    digest: str
    operations: str
    constants: str


class Hasher:
    """Takes in jaxprs and plain values, in order."""

    def __init__(self) -> None:
        self._operations, self._values = hashlib.sha256(), hashlib.sha256()
        self._constants: set[bytes] = set()
        self._in_rule = False

    def result(self) -> Fingerprint:
        """Returns the hashes of all that it has taken in."""
        both = hashlib.sha256(self._operations.digest() + self._values.digest())
        constants = hashlib.sha256(b"".join(sorted(self._constants)))
        return Fingerprint(
            both.hexdigest(), self._operations.hexdigest(), constants.hexdigest()
        )

    def words(self, *words: object) -> None:
        """Takes in a part of the structure, as it prints."""
        self._operations.update(f"{words}".encode())

    def data(self, data: bytes) -> None:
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
            self.data(array.tobytes())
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
            for x in atoms:
                if isinstance(x, core.Literal):
                    self.constant(x.val)
                    self.words(_type(x.aval))
                elif x in numbers:
                    self.words(numbers[x])
                else:
                    self.words(numbers.setdefault(x, len(numbers)), _type(x.aval))
            self.words()

        for const in own if consts is None else consts:
            self.constant(const)
        atoms([*jaxpr.constvars, *jaxpr.invars])
        for eqn in jaxpr.eqns:
            atoms(eqn.invars)
            self._equation(eqn)
            atoms(eqn.outvars)
        atoms(jaxpr.outvars)

    def _equation(self, eqn: core.JaxprEqn) -> None:
        name = eqn.primitive.name
        self.words(name)
        if name == compat.HIGH_LEVEL:
            self.jaxpr(compat.expansion_of(eqn))
        elif name in _CUSTOM_DERIVATIVES:
            self.jaxpr(eqn.params["call_jaxpr"])
            # A rule often calls its own function, whose rule is then not followed.
            if not self._in_rule and compat.has_users_rule(eqn):
                self._rule(eqn)
        else:
            params = eqn.params.items()
            self._parameter({k: x for k, x in params if not _INCIDENTAL.fullmatch(k)})

    def _rule(self, eqn: core.JaxprEqn) -> None:
        """JAX keeps a custom derivative as Python code, so this traces it."""
        avals = interpreter.avals(eqn.invars)
        moving = [
            i
            for i, aval in enumerate(avals)
            if i >= eqn.params["num_consts"] and jnp.issubdtype(aval.dtype, jnp.inexact)
        ]

        def derivative(*args: jax.Array) -> object:
            def of_moving(values: dict[int, jax.Array]) -> list[jax.Array]:
                out = compat.bind(eqn, [values.get(i, x) for i, x in enumerate(args)])
                return [x for x in out if jnp.issubdtype(x.dtype, jnp.inexact)]

            out, pull = jax.vjp(of_moving, {i: args[i] for i in moving})
            return pull(out)

        try:
            with compat.settings_of(eqn):
                traced, consts = interpreter.trace(derivative, *avals)
        except Exception:  # A rule may forbid derivatives.
            return
        self._in_rule = True
        self.jaxpr(traced.jaxpr, consts)
        self._in_rule = False

    def _parameter(self, value: Any) -> None:
        if hasattr(value, "eqns"):
            self.jaxpr(value)
        elif isinstance(value, np.ndarray | jax.Array | float):
            self.constant(value)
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
            self.words(_type(value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            self._parameter([getattr(value, f.name) for f in dataclasses.fields(value)])
        elif callable(value) and not isinstance(value, enum.Enum):
            self.words(getattr(value, "__qualname__", type(value).__name__))
        else:
            self.words(_ADDRESS.sub("", str(value)))


def _type(aval: object) -> tuple[object, ...]:
    return str(getattr(aval, "dtype", "")), *map(str, getattr(aval, "shape", ()))
