"""Traces a function: once, for each of some ranges of sizes, or for each size.

The first trace has a symbol for each size. If Python code asks something about a size,
such as `n > 3`, the trace fails and `python_sizes` notes where the answer changes. The
range is cut there, and each piece is traced again. The last resort is one trace for
each exact size.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import ArrayLike, Arrays, Aval, PyTree, Shape, Size
from tff_xla._src.passes.padding import analysis, ranges, repeats, symbols
from tff_xla._src.passes.padding.python_sizes import questions
from tff_xla._src.passes.padding.values import Dim, Padded

MAX_CASES = 64
_MOST_PROBES = 1024  # Traces that fail are quick, and are not compiled.


@dataclasses.dataclass(frozen=True)
class Case:
    """The function, traced with an int or a symbolic size for each `Dim`."""

    sizes: Mapping[Dim, Size]
    traced: jaxprs.Traced
    consts: Arrays

    @property
    def out_avals(self) -> list[Aval]:
        return jaxprs.avals(self.traced.jaxpr.outvars)

    @property
    def dims(self) -> dict[str, Dim]:
        """What each of its symbols stands for."""
        return {n: d for d, size in self.sizes.items() for n in symbols.names_in(size)}


@dataclasses.dataclass(frozen=True)
class Cases:
    """Traces that cover all sizes between them."""

    outcomes: Sequence[Case | Exception]
    boxes: Sequence[ranges.Box]  # The sizes that each is for.
    index: ArrayLike  # Which of them applies, at run time.
    dims: Mapping[str, Dim]  # What each symbol stands for.
    traces: Sequence[Case]  # The outcomes that are not errors.


class Function:
    """A function of the contents of padded arrays."""

    def __init__(
        self, fn: Callable[..., PyTree], inputs: Sequence[Padded], scope: symbols.Scope
    ) -> None:
        self._fn = fn
        self.inputs = inputs
        self.scope = scope
        found = {
            dim: size
            for x in inputs
            for dim, size in zip(x.dims, x.sizes, strict=True)
            if dim is not None
        }
        self.sizes = {dim: jnp.asarray(found[dim], np.int32) for dim in sorted(found)}

    def shapes(self, sizes: Mapping[Dim, Size]) -> list[Shape]:
        """Returns the shapes of the inputs' contents."""
        return [
            tuple(
                length if dim is None else sizes[dim]
                for dim, length in zip(x.dims, x.data.shape, strict=True)
            )
            for x in self.inputs
        ]

    def trace(self, try_symbols: bool) -> Cases:
        """Returns the traces, or raises if there would be too many."""
        if not self.sizes:
            return self._cases([({}, self._trace({}))])
        cause: Exception = errors.NotCompilableError("its derivative needs them")
        if try_symbols:
            try:
                return self._symbolic_cases()
            except Exception as error:
                cause = error
        return self._exact_cases(cause)

    def _trace(self, sizes: Mapping[Dim, Size]) -> Case:
        avals = [
            jax.typeof(x.data).update(shape=shape)
            for x, shape in zip(self.inputs, self.shapes(sizes), strict=True)
        ]
        names = symbols.names_in(list(sizes.values()))
        with self.scope.tracing(names):
            traced, consts = jaxprs.trace(self._fn, *avals)
        if names:
            analysis.require_supported(traced.jaxpr)
        return Case(sizes, traced, consts)

    def _attempt(self, sizes: Mapping[Dim, Size]) -> Case | Exception:
        """Traces at exact sizes. They may never occur, so an error is an outcome."""
        try:
            return self._trace(sizes)
        except (errors.NotCompilableError, NotImplementedError):
            raise
        except Exception as error:
            if self.scope.depth or self.scope.late_failure:
                raise  # Another call's symbols may be to blame.
            return error

    def _cases(
        self,
        found: Iterable[tuple[ranges.Box, Case | Exception]],
        cause: Exception | None = None,
    ) -> Cases:
        """`cause` is why one trace did not serve."""
        boxes, outcomes = zip(*found, strict=True)
        traces = [outcome for outcome in outcomes if isinstance(outcome, Case)]
        if not traces:
            raise outcomes[-1]
        if cause is not None:
            repeats.note([case.traced.jaxpr for case in traces], cause)
        dims = {name: dim for case in traces for name, dim in case.dims.items()}
        return Cases(outcomes, boxes, ranges.index(boxes, self.sizes), dims, traces)

    def _symbolic_cases(self) -> Cases:
        """Cuts the ranges of sizes until the code's questions have one answer."""
        choices = {
            dim: [ranges.whole(dim), *[ranges.single(0)] * dim.may_be_empty]
            for dim in self.sizes
        }
        if ranges.count(choices) > (limit := ranges.allowed(MAX_CASES)):
            raise errors.NotCompilableError("too many of its axes may be empty")
        pending = list(ranges.combinations(choices))
        everything = pending[0]
        found: list[tuple[ranges.Box, Case | Exception]] = []
        most, cause = 0, None  # Of the question that made the most pieces.
        while pending:
            box = pending.pop(0)
            sizes = {
                dim: self.scope.new_size(span)
                if len(span) > 1 or box is everything
                else span[0]
                for dim, span in box.items()
            }
            if not symbols.names_in(list(sizes.values())):
                found.append((box, self._attempt(sizes)))
                continue
            known = len(self.scope.doubts)
            try:
                found.append((box, self._trace(sizes)))
            except Exception as error:
                pieces = self._pieces(box, sizes, error, self.scope.doubts[known:])
                if 1 < ranges.count(pieces) <= limit - len(found) - len(pending):
                    pending[:0] = ranges.combinations(pieces)
                    if ranges.count(pieces) > most:
                        most, cause = ranges.count(pieces), error
                elif box is not everything and (failure := self._failure(box)):
                    found.append((box, failure))
                else:
                    raise
        return self._cases(found, cause)

    def _pieces(
        self,
        box: ranges.Box,
        sizes: Mapping[Dim, Size],
        error: Exception,
        doubts: Sequence[Size],
    ) -> dict[Dim, list[range]]:
        """Cuts each range where that may help a trace that failed."""
        cuts = self.scope.tested
        if symbols.names_in(list(sizes.values())).isdisjoint(cuts):
            cuts = questions.suspects(doubts, error)
        return {
            dim: ranges.cut(
                span, [p for n in symbols.names_in(sizes[dim]) for p in cuts.get(n, ())]
            )
            for dim, span in box.items()
        }

    def _failure(self, box: ranges.Box) -> Exception | None:
        """Returns the error, if the code rejects the sizes that the box was cut to."""
        probes = {
            dim: sorted({span[0], span[-1]}) if span == ranges.whole(dim) else span
            for dim, span in box.items()
        }
        if ranges.count(probes) > _MOST_PROBES:
            return None
        failure = None
        for sizes in ranges.combinations(probes):
            if isinstance(outcome := self._attempt(sizes), Case):
                return None
            failure = failure or outcome
        return failure

    def _exact_cases(self, cause: Exception) -> Cases:
        choices: dict[Dim, Sequence[int]] = {
            dim: range(0 if dim.may_be_empty else dim.least, dim.bound + 1)
            for dim in self.sizes
        }
        if ranges.count(choices) > (limit := ranges.allowed(MAX_CASES)):
            choices = {dim: dim.only or sizes for dim, sizes in choices.items()}
        if ranges.count(choices) > limit:
            self._trace({dim: dim.bound for dim in self.sizes})  # The user's own error.
            raise errors.NotCompilableError(
                f"it needs its exact sizes ({_first_line(cause)}), and they have "
                f"{ranges.count(choices)} combinations, more than {limit}. Use "
                "`x.shape[0]` for `len(x)`, and `size * 4 // 5` for `int(0.8 * size)`"
            ) from cause
        found = (
            ({d: ranges.single(n) for d, n in sizes.items()}, self._attempt(sizes))
            for sizes in ranges.combinations(choices)
        )
        return self._cases(found, cause)


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {symbols.describe(line, lambda _: 'size')}"
