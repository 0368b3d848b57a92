"""Refuses tensors that share memory with a trained weight.

In PyTorch they change with each step of the optimizer. Here each is a value of its own.
"""

import collections
import types
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tff_xla._src.frontends.torch import watching


class Trained:
    """The memory of those weights that are trained."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._by_storage = collections.defaultdict(list)
        for name, x in weights.items():
            if x.requires_grad and (place := _place(x)):
                self._by_storage[place[0]].append((name, place[1]))

    def require_apart(self, x: Tensor, name: str | None = None) -> None:
        """Raises if `x`, which may be the weight `name`, overlaps another."""
        if not (place := _place(x)):
            return
        for other, elements in self._by_storage.get(place[0], ()):
            if other != name and np.shares_memory(elements, place[1]):
                what = f"`{name}`" if name else "A tensor that the code reads"
                watching.refuse(
                    f"{what} shares its memory with `{other}`, but would not change "
                    "with it in training. To tie them, use the one parameter in "
                    "`forward`, as in `F.linear(x, layer.weight.t())`. To keep them "
                    "apart, make one with `.detach().clone()`."
                )


def _place(x: Tensor) -> tuple[int, np.ndarray] | None:
    """Returns the storage's address, and an array at that of `x`, not to be read."""
    with torch._C.DisableTorchFunction():  # There is no public way around a mode.
        if not watching.is_real(x) or x.layout != torch.strided or not x.data_ptr():
            return None
        interface = {
            "version": 3,
            "data": (x.data_ptr(), True),
            "typestr": f"V{x.itemsize}",
            "shape": tuple(x.shape),
            "strides": tuple(n * x.itemsize for n in x.stride()),
        }
        elements = np.asarray(types.SimpleNamespace(__array_interface__=interface))
        return x.untyped_storage().data_ptr(), elements
