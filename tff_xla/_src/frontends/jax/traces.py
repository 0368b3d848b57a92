"""Traces a function for its type alone, in a way that can be repeated and compared."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import jaxprs
from tff_xla._src.base.jaxprs.fingerprints import Hasher
from tff_xla._src.base.types import Aval, PyTree, Size
from tff_xla._src.frontends.jax import outlines, replay
from tff_xla._src.passes import effects, padding
from tff_xla._src.passes.effects import primitives
from tff_xla._src.passes.padding import symbols
from tff_xla._src.passes.padding.python_sizes import int_methods
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import FlatValue

Function = Callable[[Sequence[FlatValue]], Sequence[FlatValue]]
# It gives an unknown size, from the number of its tensor and of its axis.
Sizes = Callable[[int, int], int]
Way = Callable[[Function], "Trace"]

# A symbol needs a bound. It is low, since `0.8 * size` makes a table of that length.
_LARGEST_SIZE = 2**16


@dataclasses.dataclass(frozen=True)
class Trace:
    """A function of flat values, as a jaxpr."""

    jaxpr: Any
    consts: list[Any]
    known: dict[int, np.ndarray]  # The results that need no trace, such as strings.
    is_general: bool  # Whether it holds for all the values of the type.

    def hashed(self) -> Hasher:
        """Hashes it anew, since it may share arrays and custom rules with the user."""
        numbers: dict[str, int] = {}

        def label(name: str) -> str:
            return f"n{numbers.setdefault(name, len(numbers))}"

        hasher = Hasher(functools.cache(lambda size: symbols.describe(size, label)))
        hasher.jaxpr(self.jaxpr, self.consts)
        for place, value in self.known.items():
            hasher.words(place)
            hasher.constant(value)
        whole = Hasher()  # It is kept, and needs none of the other's tables.
        whole.include(hasher)
        return whole

    def __call__(self, values: Sequence[FlatValue]) -> list[FlatValue]:
        if not self.is_general:
            raise replay.DoesNotServeError
        results = replay.run(self.jaxpr, self.consts, values)
        for place, value in self.known.items():
            results.insert(place, value)
        return results


def ways(
    types: Sequence[fl.Type], examples: Sequence[tuple[Sizes, int | None]]
) -> Iterator[Way]:
    """Yields ways to trace a function of these flat types, the most general first.

    `examples` are sizes and lengths that it accepts, as `samples` takes them.
    """
    yield functools.partial(symbolic, types)
    for sizes, length in examples:
        yield functools.partial(_concrete, types, sizes)
        yield functools.partial(on_samples, types, sizes, length)


def symbolic(types: Sequence[fl.Type], function: Function) -> Trace:
    """The tensors share a symbol for each axis, and each sequence has its own."""
    int_methods.install()
    with symbols.borrowed_scope() as scope:
        names: set[str] = set()

        def up_to(bound: int) -> Size:
            size = scope.new_size(range(1, min(bound, _LARGEST_SIZE) + 1))
            names.update(symbols.names_in(size))
            return size

        shared = functools.cache(lambda owner, axis: up_to(_LARGEST_SIZE))

        def sizes(number: int, axis: int) -> Size:
            is_sequence = isinstance(types[number], fl.SequenceType)
            return shared(number if is_sequence else None, axis)

        with scope.tracing(names):
            return _outline(types, sizes, up_to, function, is_general=True)


def _concrete(types: Sequence[fl.Type], sizes: Sizes, function: Function) -> Trace:
    rows = functools.partial(min, 257)  # A huge batch size stands for one batch.
    return _outline(types, sizes, rows, function, is_general=False)


def _outline(
    types: Sequence[fl.Type],
    sizes: Callable[[int, int], Size],
    rows: Callable[[int], Size],
    function: Function,
    is_general: bool,
) -> Trace:
    def tensor(number: int, spec: fl.TensorType) -> Aval:
        shape = [sizes(number, i) if n is None else n for i, n in enumerate(spec.shape)]
        return jax.core.ShapedArray(shape, spec.dtype)

    def run(*args: jax.Array) -> Sequence[FlatValue]:
        values: list[Any] = list(args)
        for i, spec in enumerate(types):
            if isinstance(spec, fl.SequenceType):
                parts = [tensor(i, x) for x in structures.flat_types(spec.element)]
                element = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in parts)
                values[i] = outlines.Outlined(args[i], element, rows)
        return function(values)

    avals = [
        outlines.HANDLE if isinstance(spec, fl.SequenceType) else tensor(i, spec)
        for i, spec in enumerate(types)
    ]
    return _trace(run, avals, is_general)


def on_samples(
    types: Sequence[fl.Type],
    sizes: Sizes,
    length: int | None,
    function: Function,
) -> Trace:
    """For strings, and for code that needs real sequences, such as their derivative."""
    return _trace(
        lambda zero: function(samples(types, zero, sizes, length)),
        [outlines.HANDLE],
        is_general=False,
    )


def _trace(
    run: Callable[..., Sequence[FlatValue]], avals: Sequence[Aval], is_general: bool
) -> Trace:
    known, made_here = {}, []

    def arrays(value: Any) -> PyTree:
        if isinstance(value, outlines.Outlined):
            return value.handle
        if isinstance(value, sequences.Sequence):
            made_here.append(True)
        if isinstance(value, sequences.Indexed):
            return value.length, value.element(np.int32(0))
        if isinstance(value, sequences.Listed):
            return [list(map(arrays, element)) for element in value.elements]
        return None if structures.is_text(value) else value

    def traced_results(*args: jax.Array) -> PyTree:
        results = dict(enumerate(run(*args)))
        for place, value in results.items():
            if isinstance(value, np.ndarray | np.generic):
                known[place] = np.array(value)
        return [arrays(x) for place, x in results.items() if place not in known]

    with _on_its_own():
        traced, consts = jaxprs.trace(traced_results, *avals)
    # A seeded TensorFlow op notes in its trace which step runs it.
    has_turns = any(e.primitive is primitives.turn_p for e in jaxprs.walk(traced.jaxpr))
    # NumPy arrays are copied, since the user may write to them later.
    consts = [np.array(x) if _is_on_host(x) else x for x in consts]
    is_general = is_general and not has_turns and not made_here
    return Trace(traced.jaxpr, consts, known, is_general)


def _is_on_host(const: Any) -> bool:
    return isinstance(const, np.ndarray) and const.ndim > 0


@contextlib.contextmanager
def _on_its_own() -> Iterator[None]:
    """Keeps the call that is being traced, if any, out of the trace."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        padding.unnested(),
        effects.turns.in_step(None),
    ):
        yield


def samples(
    types: Sequence[fl.Type], zero: jax.Array, sizes: Sizes, length: int | None
) -> list[FlatValue]:
    """Returns traced flat values of these types, made of a traced `zero`."""
    return [
        _sample(type_spec, zero, functools.partial(sizes, number), length)
        for number, type_spec in enumerate(types)
    ]


def _sample(
    type_spec: fl.Type, zero: jax.Array, sizes: Callable[[int], int], length: int | None
) -> FlatValue:
    """Returns a traced flat value of a type, with `sizes` for its unknown ones."""
    if isinstance(type_spec, fl.SequenceType):
        parts = structures.flat_types(type_spec.element)
        element = tuple(_sample(part, zero, sizes, length) for part in parts)
        if length is None and all(isinstance(x, jax.Array) for x in element):
            return sequences.Indexed(zero, 2, lambda _: element)
        return sequences.Listed([element] * (length or 1))
    shape = [sizes(i) if n is None else n for i, n in enumerate(type_spec.shape)]
    if type_spec.dtype.kind == "U":
        return np.full(shape, b"", object)
    return jnp.broadcast_to(zero.astype(type_spec.dtype), shape)
