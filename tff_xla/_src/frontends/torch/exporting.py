"""Traces a function of tensors into a graph of the ops that have rules."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
import torch

# Without this setting, an export assumes that no varying size is 1, and has no guard.
from torch.fx.experimental import _config

from tff_xla._src.frontends.torch import graphs, ops, tensors, watching


@dataclasses.dataclass(frozen=True)
class Argument:
    """What the code sees of a tensor."""

    dtype: np.dtype
    varying: tuple[int, ...] = ()  # The axes whose sizes differ between calls.
    requires_grad: bool = False


def export(
    fn: Callable[..., Sequence[Any]],
    arguments: Sequence[Argument],
    shapes: Sequence[Sequence[int]],
) -> graphs.Graph:
    """Returns a graph that holds for these shapes, and for as many others as it can."""
    types: list[graphs.Type] = []
    environments: list[Any] = []

    class Whole(torch.nn.Module):
        def forward(self, args: list[torch.Tensor]) -> list[Any]:
            types[:] = graphs.type_of(args)
            sizes = (n for x in args for n in x.shape if isinstance(n, torch.SymInt))
            environments.extend(n.node.shape_env for n in sizes)
            with watching.Watcher():
                return list(fn(*args))

    examples = [
        torch.empty(shape, dtype=tensors.torch_dtype(x.dtype)).requires_grad_(
            x.requires_grad
        )
        for x, shape in zip(arguments, shapes, strict=True)
    ]
    varying = [dict.fromkeys(x.varying, torch.export.Dim.AUTO) for x in arguments]
    with (
        _config.patch(backed_size_oblivious=True),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Its own use.
        program = torch.export.export(Whole(), (examples,), dynamic_shapes=(varying,))
        program = program.run_decompositions(ops.decompositions())
    guards = _guards(environments[0]) if environments else []
    graph = graphs.read(program, types, guards)
    if missing := sorted({s.op for s in graph.steps if not ops.find(s.op)}):
        raise NotImplementedError(
            f"These PyTorch ops have no rule in tff_xla: {', '.join(missing)}."
        )
    return graph


def _guards(environment: Any) -> list[sympy.Basic]:
    asserted = environment.deferred_runtime_asserts.values()
    found = [*environment.guards, *(x for each in asserted for x in each)]
    return list(dict.fromkeys(x.expr for x in found))
