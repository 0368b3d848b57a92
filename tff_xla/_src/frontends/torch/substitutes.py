"""What an export runs in the place of some of PyTorch's functions.

Each takes the function's own arguments, and returns `NotImplemented` to leave it alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
import torch.nn.functional as F
from torch import Tensor

_DRAWN = "tff_xla_drawn"  # An attribute of what `torch.rand` returned.


@torch.library.custom_op("tff_xla::recurrence", mutates_args=())
def _recurrence(
    kind: str,
    inputs: Tensor,
    first: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    """Returns the outputs and the last state, from the inputs' share of the gates."""
    raise NotImplementedError("This op is only ever exported.")


@_recurrence.register_fake
def _(kind: str, inputs: Tensor, first: Sequence[Tensor], *_: object) -> list[Tensor]:
    outputs = inputs.new_empty(inputs.shape[0], *first[0].shape)
    return [outputs, *(x.new_empty(x.shape) for x in first)]


def _recurrent(
    kind: str,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """PyTorch would trace each time step, which is slow and fixes their number."""
    x, ways = input.transpose(0, 1) if batch_first else input, 1 + bidirectional
    # A product with a transposed tensor would ask whether its sizes are 1.
    x = x.clone(memory_format=torch.contiguous_format)
    states, lasts = [hx] if isinstance(hx, Tensor) else hx, []
    each = len(params) // (num_layers * ways)
    for layer in range(num_layers):
        x, outputs = F.dropout(x, dropout, train) if layer else x, []
        for way in range(ways):
            n = layer * ways + way
            w_ih, w_hh, *rest = params[n * each : (n + 1) * each]
            b_ih, b_hh = rest[:2] if has_biases else (None, None)
            if has_biases and kind != "gru":  # One sum serves all the steps.
                b_ih, b_hh = rest[0] + rest[1], None
            projection = rest[-1] if len(rest) % 2 else None
            inputs, first = F.linear(x, w_ih, b_ih), [state[n] for state in states]
            y, *last = _recurrence(kind, inputs, first, w_hh, b_hh, projection, way > 0)
            outputs.append(y)
            lasts.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    ends = map(torch.stack, zip(*lasts, strict=True))
    return x.transpose(0, 1) if batch_first else x, *ends


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Any:
    """PyTorch would fold the batch into the channels, which costs their layout."""
    if running_mean is not None or running_var is not None or not use_input_stats:
        return NotImplemented
    return torch.group_norm(input, input.shape[1], weight, bias, eps)


class CumulativeAverage:
    """Stands for a batch norm's `momentum=None`, for which it would read its count."""

    def __init__(self, layer: torch.nn.Module) -> None:
        self.layer = layer


def _batch_norm(x: Tensor, *running: Tensor, momentum: Any, **options: Any) -> Any:
    if not isinstance(momentum, CumulativeAverage):
        return NotImplemented
    if not options["training"] or running[0] is None:
        return F.batch_norm(x, *running, momentum=0.0, **options)
    found = [torch.zeros_like(old) for old in running]
    y = F.batch_norm(x, *found, momentum=1.0, **options)
    for old, new in zip(running, found, strict=True):
        old += (new - old) / momentum.layer.num_batches_tracked
    return y


def _squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Any:
    """Asks whether a varying size is 1, which the export would deny without a guard."""
    axes = jax.tree.leaves([dims, dim]) or range(input.ndim)
    for axis in axes if input.ndim else ():
        bool(input.shape[axis] == 1)
    return NotImplemented


def _embedding(ids: Tensor, weight: Tensor, **options: Any) -> Any:
    """With `max_norm`, it first shortens the rows that it reads, in place."""
    if (limit := options["max_norm"]) is None:
        return NotImplemented
    rows = weight.detach()
    norms = rows.norm(options["norm_type"], dim=1)
    is_read = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, ids.ravel(), True)
    scales = torch.where(is_read & (norms > limit), limit / (norms + 1e-7), 1)
    rows.copy_(rows * scales[:, None] + (weight - rows))  # The gradient is unchanged.
    return F.embedding(ids, weight, **options | {"max_norm": None})


def _is_all_true(valid: Tensor) -> bool:
    """`torch.distributions` raises unless it is, and so does the round."""
    message = "A parameter or a value of a PyTorch distribution is out of its range."
    torch._assert_async(valid.all(), message)  # It has no public name.
    return True


def _rand(*args: Any, **kwargs: Any) -> Tensor:
    x = torch.rand(*args, **kwargs)
    setattr(x, _DRAWN, x._version)  # A write changes it.
    return x


def _less(x: Tensor, other: Any) -> Any:
    """Many models of `transformers` skip a layer if `rand([]) < layerdrop`, often 0."""
    is_uniform = not x.ndim and getattr(x, _DRAWN, None) == x._version
    if is_uniform and type(other) in (int, float) and not 0 < other < 1:
        return torch.tensor(other >= 1)
    return NotImplemented


def _deepcopy(x: Tensor, memo: object) -> Tensor:
    """PyTorch would read its memory."""
    return x.detach().clone().requires_grad_(x.requires_grad)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch._is_all_true: _is_all_true,
    torch.rand: _rand,
    **dict.fromkeys([Tensor.lt, Tensor.__lt__], _less),
    Tensor.__deepcopy__: _deepcopy,
    F.embedding: _embedding,
    **dict.fromkeys([torch.squeeze, Tensor.squeeze, Tensor.squeeze_], _squeeze),
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    **{
        getattr(torch, kind): functools.partial(_recurrent, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}
