"""Sees each call of PyTorch during an export, and keeps what the export would lose."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.overrides import TorchFunctionMode


class Watcher(TorchFunctionMode):
    """The graph knows `detach`, but neither `no_grad` nor `.data`."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if not torch.is_grad_enabled():
            args, kwargs = jax.tree.map(_detached, (args, kwargs))
        return func(*args, **kwargs)


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x
