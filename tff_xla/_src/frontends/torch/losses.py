"""A module and its loss, as a JAX function of weights and a batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends.torch import graphs, layouts, tensors
from tff_xla._src.frontends.torch.exporting import Argument
from tff_xla._src.frontends.torch.functions import Function
from tff_xla._src.frontends.torch.modules import Snapshot

Weights = dict[str, jax.Array]


def as_arrays(sample: PyTree) -> PyTree:
    """Replaces the tensors in a batch."""
    return jax.tree.map(
        lambda x: tensors.to_numpy(x) if isinstance(x, torch.Tensor) else x, sample
    )


class Loss:
    """Exports `fn(module, batch, training)`, which returns a pytree of tensors.

    Args:
        module: The module, whose attributes count as they are now.
        fn: The loss.
        types: The dtype and shape of each part of a batch, with `None` where it varies.
        shapes: Those of one batch.

    Attributes:
        orders: For each weight, the order in which PyTorch's axes are stored.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        fn: Callable[..., PyTree],
        types: PyTree,
        shapes: PyTree,
    ) -> None:
        self._snapshot, self._fn = Snapshot(module), fn
        weights = self._snapshot.weights
        columns, self._batch = jax.tree.flatten(types)
        arguments = [
            Argument(tensors.numpy_dtype(x.dtype), (), x.requires_grad)
            for x in weights.values()
        ]
        arguments += map(_column, columns)
        self._results: dict[bool, Any] = {}
        self._functions = {
            training: Function(functools.partial(self._flat, training), arguments)
            for training in (True, False)
        }
        given = [*weights.values(), *jax.tree.leaves(shapes)]
        graph, _ = self._functions[True].graph([tuple(x.shape) for x in given])
        kernels = {s.args[1] for s in graph.steps if s.op == "convolution.default"}
        inputs = dict(zip(weights, map(graphs.Ref, graph.inputs), strict=False))
        self.orders = {
            name: layouts.kernel_order(x.ndim)
            if inputs[name] in kernels
            else tuple(range(x.ndim))
            for name, x in weights.items()
        }
        _, assigned = self._results[True].unflatten(graph.outputs)
        self._state = {*assigned, *(list(weights)[i] for i in graph.written)}

    def weights(self) -> tuple[Weights, Weights, Weights]:
        """Returns those that are trained, those that the loss writes, and the rest."""
        params, state, frozen = Weights(), Weights(), Weights()
        for name, x in self._snapshot.weights.items():
            kind = (
                params if x.requires_grad else state if name in self._state else frozen
            )
            kind[name] = jnp.array(tensors.to_numpy(x).transpose(self.orders[name]))
        return params, state, frozen

    def __call__(
        self, weights: Weights, batch: PyTree, key: jax.Array, training: bool
    ) -> tuple[PyTree, Weights]:
        """Returns what the loss does, and the weights that it wrote."""
        args = [layouts.tensor(weights[k], order) for k, order in self.orders.items()]
        outputs, written = self._functions[training](
            key, *args, *jax.tree.leaves(batch)
        )
        result, assigned = self._results[training].unflatten(outputs)
        names = list(self.orders)
        new = {names[i]: x for i, x in written.items() if i < len(names)} | assigned
        stored = {name: layouts.stored(x, self.orders[name]) for name, x in new.items()}
        return layouts.plain(result), stored

    def _flat(self, training: bool, *args: torch.Tensor) -> list[Any]:
        weights: Mapping[str, Any] = dict(
            zip(self._snapshot.weights, args, strict=False)
        )
        batch = jax.tree.unflatten(self._batch, args[len(weights) :])
        with self._snapshot.holding(weights, training) as assigned:
            result = self._fn(self._snapshot.module, batch, training)
        outputs, self._results[training] = jax.tree.flatten((result, assigned))
        return outputs


def _column(column: Any) -> Argument:
    dtype = np.dtype(np.int64 if column.dtype == np.int32 else column.dtype)
    varying = (axis for axis, n in enumerate(column.shape) if not axis or n is None)
    return Argument(dtype, tuple(varying))
