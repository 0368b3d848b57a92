"""A PyTorch function of tensors as a JAX function, for all sizes."""

from collections.abc import Callable, Sequence

import jax
import sympy

from tff_xla._src.base import errors
from tff_xla._src.base.types import PyTree, Shape, Size
from tff_xla._src.frontends.torch import (
    custom_gradients,
    exporting,
    graphs,
    interpreter,
    ops,
    sizes,
)
from tff_xla._src.frontends.torch.exporting import Argument, Trace
from tff_xla._src.frontends.torch.graphs import Graph
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.passes.padding import symbols


class Function:
    """Exports `fn` when it meets sizes for which none of its graphs holds.

    Args:
        fn: Takes tensors, and returns a pytree of tensors and numbers.
        arguments: What each tensor is in PyTorch.
        by_digest: Graphs to share with functions that may well compute the same.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        arguments: Sequence[Argument],
        by_digest: dict[bytes, Graph] | None = None,
    ) -> None:
        self._fn, self._arguments = fn, arguments
        self._by_digest = {} if by_digest is None else by_digest
        self._first: tuple[list[list[int]], bytes] | None = None
        self.graphs: list[Graph] = []

    def __call__(
        self, key: jax.Array, *args: Tensor
    ) -> tuple[PyTree, dict[int, Tensor]]:
        """Returns the result, and the arguments that `fn` writes, by position."""
        graph, known = self.graph([x.shape for x in args])
        return interpreter.run(graph, known, key, args)

    def graph(self, shapes: Sequence[Shape]) -> tuple[Graph, sizes.Sizes]:
        """Returns the graph for these shapes, and the values of its symbols."""
        for graph in self.graphs:
            if (known := _match(graph, shapes)) is not None:
                return graph, known
        largest = [[symbols.padded_size(n) for n in shape] for shape in shapes]
        trace = Trace(self._fn, self._arguments, largest)
        if not self.is_unchanged():
            raise errors.ChangedError(
                "The loss must be traced again for another size of batch, but no "
                "longer gives the operations and constants that it gave when the model "
                "was made. Make the model after the change."
            )
        if (digest := trace.digest()) not in self._by_digest:
            self._by_digest[digest] = _with_rules(trace)
        self._first = self._first or (largest, digest)
        self.graphs.append(graph := self._by_digest[digest])
        known = _match(graph, shapes)
        assert known is not None
        return graph, known

    def is_unchanged(self) -> bool:
        """Tells whether `fn` still computes what it did in its first trace."""
        if self._first is None:
            return True
        return self.trace(self._fn).digest() == self._first[1]

    def trace(self, fn: Callable[..., PyTree]) -> Trace:
        """Exports a function on the arguments of the first trace."""
        assert self._first is not None
        return Trace(fn, self._arguments, self._first[0])


def _with_rules(trace: Trace) -> Graph:
    """Has PyTorch replace the ops that work in place, and those without a rule."""
    with exporting.settings():
        program = trace.program.run_decompositions(ops.decompositions())
    graph = graphs.read(program, trace.types, trace.guards(), trace.tree)
    used = {s.op for s in graph.steps} - {custom_gradients.START, custom_gradients.END}
    if missing := sorted(op for op in used if not ops.find(op)):
        raise NotImplementedError(
            f"These PyTorch ops have no rule in tff_xla: {', '.join(missing)}."
        )
    return graph


def _match(graph: Graph, shapes: Sequence[Shape]) -> sizes.Sizes | None:
    """Returns the values of the graph's symbols, if it holds for these shapes."""
    known: dict[sympy.Symbol, Size] = {}
    guards = []
    for expected, shape in zip(graph.inputs.values(), shapes, strict=True):
        for wanted, size in zip(expected.shape, shape, strict=True):
            if isinstance(wanted, sympy.Symbol) and wanted not in known:
                known[wanted] = size
            elif type(size) is not int or size != wanted:
                known[name := sympy.Symbol(f"axis{len(known)}", integer=True)] = size
                guards.append(sympy.Eq(name, wanted))
    holds = all(sizes.evaluate(guard, known) for guard in [*guards, *graph.guards])
    return known if holds else None
