"""Copies a user's module, with other values in its weights."""

import copy
from collections.abc import Mapping

import numpy as np
import torch

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.torch import tensors
from tff_xla._src.frontends.torch.modules import Snapshot


def with_weights(
    snapshot: Snapshot,
    weights: Mapping[str, Array],
    orders: Mapping[str, tuple[int, ...]],
) -> torch.nn.Module:
    """Returns the module as it was, with `weights`, whose axes are in `orders`."""
    with snapshot.as_it_was():
        # `deepcopy` refuses a computed tensor, such as the `weight` of a pruned layer.
        twins = {
            id(x): x.detach().clone()
            for layer in snapshot.module.modules()
            for x in vars(layer).values()
            if isinstance(x, torch.Tensor) and not x.is_leaf
        }
        module = copy.deepcopy(snapshot.module, twins)
    for name, old in snapshot.weights.items():
        twin = twins[id(old)].detach()
        axes = np.argsort(orders[name]).tolist()
        new = tensors.to_torch(weights[name]).permute(axes).to(twin.device)
        # A weight that has not changed keeps the bits that 32-bit mode dropped.
        if not torch.equal(twin.to(new.dtype), new):
            twin.copy_(new)
    return module
