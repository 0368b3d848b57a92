"""A PyTorch function of tensors as a JAX function, for all sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import sympy

from tff_xla._src.base.types import Shape, Size
from tff_xla._src.frontends.torch import exporting, interpreter, sizes
from tff_xla._src.frontends.torch.exporting import Argument
from tff_xla._src.frontends.torch.graphs import Graph
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.passes.padding import symbols


class Function:
    """Exports `fn` when it meets sizes for which none of its graphs holds.

    Args:
        fn: Takes tensors, and returns a flat list of tensors and numbers.
        arguments: What each tensor is in PyTorch.
    """

    def __init__(
        self, fn: Callable[..., Sequence[Any]], arguments: Sequence[Argument]
    ) -> None:
        self._fn, self._arguments = fn, arguments
        self.graphs: list[Graph] = []

    def __call__(
        self, key: jax.Array, *args: Tensor
    ) -> tuple[list[Any], dict[int, Tensor]]:
        """Returns the results, and the arguments that `fn` writes, by position."""
        graph, known = self.graph([x.shape for x in args])
        return interpreter.run(graph, known, key, args)

    def graph(self, shapes: Sequence[Shape]) -> tuple[Graph, sizes.Sizes]:
        """Returns the graph for these shapes, and the values of its symbols."""
        for graph in self.graphs:
            if (known := _match(graph, shapes)) is not None:
                return graph, known
        largest = [[symbols.padded_size(n) for n in shape] for shape in shapes]
        self.graphs.append(exporting.export(self._fn, self._arguments, largest))
        known = _match(self.graphs[-1], shapes)
        assert known is not None
        return self.graphs[-1], known


def _match(graph: Graph, shapes: Sequence[Shape]) -> sizes.Sizes | None:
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
