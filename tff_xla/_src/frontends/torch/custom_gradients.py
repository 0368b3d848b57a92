"""Keeps the `backward` of a `torch.autograd.Function`, which an export would drop.

`backward` is traced right after `forward`, between two ops that mark its steps. The
interpreter runs those steps again for the true cotangents.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tff_xla._src.frontends.torch import watching

START, END = "tff_xla.cotangents.default", "tff_xla.with_gradients.default"
# A function's own `apply` may have been bound already, but it calls that of this class.
BASE: Any = torch.autograd.Function.__base__


@torch.library.custom_op("tff_xla::cotangents", mutates_args=())
def _cotangents(outputs: Sequence[Tensor]) -> list[Tensor]:
    raise NotImplementedError("This op is only ever exported.")


@torch.library.custom_op("tff_xla::with_gradients", mutates_args=())
def _with_gradients(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
) -> list[Tensor]:
    raise NotImplementedError("This op is only ever exported.")


@_cotangents.register_fake
@_with_gradients.register_fake
def _like(outputs: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [torch.empty_like(y) for y in outputs]


class _Context:
    """The `ctx` of one call."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(
            isinstance(x, Tensor) and x.requires_grad for x in args
        )
        self.saved_tensors: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        watching.refuse("An `autograd.Function` cannot change its inputs in place.")

    def save_for_forward(self, *tensors: Tensor) -> None:
        """Only `backward` is used."""

    def set_materialize_grads(self, value: bool) -> None:
        """An unused output has a cotangent of zeros, which means what `None` does."""


def apply(function: Any, *args: Any) -> Any:
    """Stands in for `function.apply`."""
    if function.forward.__module__.startswith("torch._library"):
        # It wraps an op of `torch.library`, which has its own place in the graph.
        return super(BASE, function).apply(*args)
    context = _Context(args)
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            result = function.forward(context, *args)
        else:
            result = function.forward(*args)
            function.setup_context(context, args, result)
    wanted = [i for i, needed in enumerate(context.needs_input_grad) if needed]
    results = list(result) if isinstance(result, tuple) else [result]
    places = [
        i
        for i, y in enumerate(results)
        if isinstance(y, Tensor)
        and y.is_floating_point()
        and not any(y is other for other in context.non_differentiable)
    ]
    if not (wanted and places and torch.is_grad_enabled()):
        return result
    outputs = [results[i] for i in places]
    given = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in results]
    cotangents = _cotangents([y.detach() for y in outputs])
    for i, cotangent in zip(places, cotangents, strict=True):
        given[i] = cotangent
    found = function.backward(context, *given)
    found = found if isinstance(found, tuple) else (found,)
    inputs = [args[i] for i in wanted]
    gradients = [
        torch.zeros_like(x) if found[i] is None else found[i].sum_to_size(x.shape).to(x)
        for i, x in zip(wanted, inputs, strict=True)
    ]
    joined = _with_gradients(outputs, cotangents, inputs, gradients)
    for i, y in zip(places, joined, strict=True):
        results[i] = y.clone()  # PyTorch forbids writes to an op's list of results.
    return tuple(results) if isinstance(result, tuple) else results[0]
