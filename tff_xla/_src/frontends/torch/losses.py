"""A module and its loss, as a JAX function of weights and a batch."""

import functools
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends.torch import copies, habits, integers, layouts, tensors
from tff_xla._src.frontends.torch.exporting import Argument
from tff_xla._src.frontends.torch.functions import Function
from tff_xla._src.frontends.torch.graphs import Graph, Ref
from tff_xla._src.frontends.torch.modules import Snapshot

Weights = dict[str, jax.Array]


def as_arrays(sample: PyTree) -> PyTree:
    """Replaces the tensors in a batch. A `DataLoader` gives a tuple as a list."""

    def convert(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return tensors.to_numpy(x)
        if isinstance(x, UserDict):  # As a tokenizer gives.
            return as_arrays(dict(x))
        is_batch = isinstance(x, list) and all(map(_is_collated, x))
        return as_arrays(tuple(x)) if is_batch and x else x

    return jax.tree.map(convert, sample, is_leaf=lambda x: isinstance(x, list))


def _is_collated(x: Any) -> bool:
    leaves = jax.tree.leaves(x)
    return all(isinstance(leaf, torch.Tensor) and leaf.ndim for leaf in leaves)


class Loss:
    """Exports `fn(module, batch, training)`, which returns a pytree of tensors.

    Args:
        module: The module, whose attributes count as they are now.
        fn: The loss.
        types: The dtype and shape of each part of a batch, with `None` where it varies.
        batches: The shapes of some batches. The loss must take one of them.

    Attributes:
        orders: For each weight, the order in which PyTorch's axes are stored.
        written: The weights that training changes in the module itself.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        fn: Callable[..., PyTree],
        types: PyTree,
        batches: Iterable[PyTree],
    ) -> None:
        self._snapshot, self._fn = Snapshot(module), fn
        weights = self._snapshot.weights
        columns, self._batch = jax.tree.flatten(types)
        floats = {x.dtype for x in module.parameters() if x.is_floating_point()}
        self._columns = [_column(x, floats == {torch.float64}) for x in columns]
        arguments = [
            Argument(tensors.numpy_dtype(x.dtype), (), x.requires_grad)
            for x in weights.values()
        ] + self._columns
        shared: dict[bytes, Graph] = {}
        self._functions = {
            training: Function(
                functools.partial(self._run, training), arguments, shared
            )
            for training in (True, False)
        }
        graph = self._first_graph(batches)
        if reset := self._snapshot.require_stateless(
            self._functions[True].is_unchanged
        ):
            self._functions[True].trace(functools.partial(self._run_twice, reset))
        self.written = set(self._by_name(graph.result[1], graph.written))
        inputs = dict(zip(weights, map(Ref, graph.inputs), strict=False))
        kernels = {s.args[1] for s in graph.steps if s.op == "convolution.default"}
        self.orders = {
            name: layouts.kernel_order(x.ndim)
            if inputs[name] in kernels
            else tuple(range(x.ndim))
            for name, x in weights.items()
        }

    def weights(self) -> tuple[Weights, Weights, Weights]:
        """Returns copies of those that are trained, the state, and the frozen ones."""
        params, state, frozen = Weights(), Weights(), Weights()
        for name, x in self._snapshot.weights.items():
            if not integers.fits_array(array := tensors.to_numpy(x)):
                raise ValueError(
                    f"`{name}` does not fit into 32 bits. Turn `jax_enable_x64` on."
                )
            trained = x.requires_grad and isinstance(x, torch.nn.Parameter)
            if trained and x.dtype == torch.float64 and not jax.enable_x64.value:
                raise ValueError(
                    f"`{name}` is float64, but would be trained in float32. Turn "
                    "`jax_enable_x64` on, or pass `module.float()`."
                )
            kind = params if trained else state if name in self.written else frozen
            kind[name] = jax.device_put(array.transpose(self.orders[name]).copy())
        return params, state, frozen

    def module(self, weights: Weights) -> torch.nn.Module:
        """Returns a copy of the module that has these weights."""
        return copies.with_weights(self._snapshot, weights, self.orders)

    def __call__(
        self, weights: Weights, batch: PyTree, key: jax.Array, training: bool
    ) -> tuple[PyTree, Weights]:
        """Returns what the loss does, and the weights that it wrote."""
        args = [layouts.tensor(weights[k], order) for k, order in self.orders.items()]
        for x, column in zip(jax.tree.leaves(batch), self._columns, strict=True):
            args.append(jnp.asarray(x, jax.dtypes.canonicalize_dtype(column.dtype)))
        (result, assigned), written = self._functions[training](key, *args)
        self._snapshot.forget_calls()
        new = self._by_name(assigned, written)
        if training and (others := sorted(new.keys() - self.written)):
            raise ValueError(
                f"The module writes `{others[0]}` only for some sizes of batch. Write "
                "it for all, if only with the value that it has."
            )
        return layouts.plain(result), {
            name: layouts.stored(x, self.orders[name]).astype(weights[name].dtype)
            for name, x in new.items()
        }

    def _first_graph(self, batches: Iterable[PyTree]) -> Graph:
        failures = []
        for batch in batches:
            given = [*self._snapshot.weights.values(), *jax.tree.leaves(batch)]
            try:
                return self._functions[True].graph([tuple(x.shape) for x in given])[0]
            except NotImplementedError:
                raise
            except RuntimeError as error:  # PyTorch's error for sizes that do not fit.
                failures.append(error)
        raise failures[0]

    def _by_name(self, assigned: Any, written: Any) -> dict[str, Any]:
        """A write to the batch lasts only for the call, as it does with a loader."""
        names = enumerate(self._snapshot.weights)
        return {name: written[i] for i, name in names if i in written} | assigned

    def _run(self, training: bool, *args: torch.Tensor) -> PyTree:
        weights = dict(zip(self._snapshot.weights, args, strict=False))
        batch = habits.unordered(jax.tree.unflatten(self._batch, args[len(weights) :]))
        with self._snapshot.holding(weights, training) as assigned:
            return self._fn(self._snapshot.module, batch, training), assigned

    def _run_twice(self, layers: list[str], *args: torch.Tensor) -> PyTree:
        self._snapshot.require_caches(layers, lambda: self._run(True, *args))
        return args[-1]


def _column(column: Any, double: bool) -> Argument:
    """JAX may have narrowed the data, so the module decides on the width of floats."""
    dtype = np.dtype(column.dtype)
    if dtype in (np.int16, np.uint16, np.int32):  # As for indices and labels.
        dtype = np.dtype(np.int64)
    elif dtype in (np.float32, np.float64):
        dtype = np.dtype(np.float64 if double else np.float32)
    varying = (axis for axis, n in enumerate(column.shape) if not axis or n is None)
    return Argument(dtype, tuple(varying))
