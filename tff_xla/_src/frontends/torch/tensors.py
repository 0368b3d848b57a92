"""Converts between PyTorch's tensors and dtypes, and NumPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tff_xla._src.base.types import Array, DType


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """Returns the same dtype, with 64 bits even if JAX has them switched off."""
    return jnp.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Returns an array that shares the memory of a tensor on the CPU."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = numpy_dtype(tensor.dtype)
    if dtype.kind in "biufc" and dtype.isbuiltin == 1:
        return tensor.numpy()
    # PyTorch does not know that NumPy can hold bfloat16 and its like.
    return tensor.view(torch_dtype(f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def to_torch(array: Array) -> torch.Tensor:
    """Returns a contiguous copy."""
    copy = np.array(jax.device_get(array), order="C")
    if copy.dtype.isbuiltin == 1:
        return torch.from_numpy(copy)
    bits = torch.from_numpy(copy.view(f"int{8 * copy.dtype.itemsize}"))
    return bits.view(torch_dtype(copy.dtype))
