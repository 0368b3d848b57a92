"""Compares a function of tensors, turned into JAX, with PyTorch itself."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tff_xla._src.frontends.torch import layouts, tensors
from tff_xla._src.frontends.torch.exporting import Argument
from tff_xla._src.frontends.torch.functions import Function


def convert(fn, *args, varying=()):
    """The arguments at the positions in `varying` have a first axis of any size."""
    arguments = [
        Argument(tensors.numpy_dtype(x.dtype), (0,) * (i in varying), x.requires_grad)
        for i, x in enumerate(args)
    ]
    return Function(lambda *args: jax.tree.leaves(fn(*args)), arguments)


def assert_same(fn, *args, varying=(), permuted=False, grad=True, tolerance=1e-5):
    """Compares the results, and the gradients for all floats. Returns the ops used.

    With `permuted`, arguments of three axes or more come with their channels last.
    """
    floats = [i for i, x in enumerate(args) if grad and x.is_floating_point()]
    args = [x.detach().clone().requires_grad_(i in floats) for i, x in enumerate(args)]
    arrays = [jnp.array(tensors.to_numpy(x)) for x in args]
    function = convert(fn, *args, varying=varying)
    expected = [torch.as_tensor(y) for y in jax.tree.leaves(fn(*args))]
    generator = torch.Generator().manual_seed(0)
    weights = {
        i: torch.randn(y.shape, generator=generator)
        for i, y in enumerate(expected)
        if y.requires_grad
    }

    def given(x):
        order = layouts.channels_last(x.ndim)
        return (
            layouts.tensor(x.transpose(order), order) if permuted and x.ndim > 2 else x
        )

    def total(inputs, arrays):
        merged = (dict(enumerate(arrays)) | inputs).values()
        results = layouts.plain(function(jax.random.key(0), *map(given, merged))[0])
        return sum(
            (jnp.sum(results[i] * w.numpy()) for i, w in weights.items()), 0.0
        ), results

    inputs = {i: arrays[i] for i in floats} if weights else {}
    gradients, results = jax.jit(jax.grad(total, has_aux=True))(inputs, arrays)
    for found, wanted in zip(results, expected, strict=True):
        _assert_close(found, wanted, tolerance, "result")
    if weights:
        sum((expected[i] * w).sum() for i, w in weights.items()).backward()
    for i, found in gradients.items():
        wanted = torch.zeros_like(args[i]) if args[i].grad is None else args[i].grad
        _assert_close(found, wanted, tolerance, f"gradient for argument {i}")
    return {step.op for graph in function.graphs for step in graph.steps}


def _assert_close(found, wanted, tolerance, what):
    found, wanted = np.asarray(found), tensors.to_numpy(wanted)
    assert found.shape == wanted.shape, what
    canonical = jax.dtypes.canonicalize_dtype
    assert canonical(found.dtype) == canonical(wanted.dtype), what
    if not jnp.issubdtype(wanted.dtype, jnp.inexact):
        np.testing.assert_array_equal(found, wanted, what)
        return
    found, wanted = (x.astype(np.result_type(x, np.float32)) for x in (found, wanted))
    scale = np.max(abs(wanted), where=np.isfinite(wanted), initial=1)
    np.testing.assert_allclose(
        found, wanted, tolerance, tolerance * scale, err_msg=what
    )
