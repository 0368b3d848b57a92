"""Compares functions of tensors, turned into JAX, with PyTorch itself."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as pytree

from tff_xla._src.base import errors
from tff_xla._src.frontends.torch import layouts, tensors
from tff_xla._src.frontends.torch.exporting import Argument
from tff_xla._src.frontends.torch.functions import Function
from tff_xla._src.passes import effects

_QUICKLY = {"xla_backend_optimization_level": 0}


def _leaves(tree):
    """JAX does not look into PyTorch's named tuples."""
    return [x for x in pytree.tree_leaves(tree) if x is not None]


def convert(fn, *args, varying=()):
    """The arguments at the positions in `varying` have a first axis of any size."""
    arguments = [
        Argument(tensors.numpy_dtype(x.dtype), (0,) * (i in varying), x.requires_grad)
        for i, x in enumerate(args)
    ]
    return Function(lambda *args: _leaves(fn(*args)), arguments)


def checked(fn, *args):
    """Compiles and runs `fn`, and raises if one of its checks fails."""
    failures = effects.Failures()

    def pure(*args):
        state = effects.initial_state(np.zeros(4, np.uint32), 0, 0)
        state, result = effects.discharge(lambda: fn(*args), state, failures)
        return state.failure, result

    failure, result = jax.jit(pure, compiler_options=_QUICKLY)(*args)
    if failure:
        raise errors.CheckError(failures.message(int(failure)))
    return result


class Case:
    """A call, and what PyTorch gives for it: results, gradients and writes."""

    def __init__(self, name, fn, args, tolerance=1e-5):
        self.name, self.fn, self.args, self.tolerance = name, fn, args, tolerance
        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
        before = torch.get_rng_state()
        self.results = [torch.as_tensor(y) for y in _leaves(fn(*copies))]
        self.is_random = not torch.equal(before, torch.get_rng_state())
        generator = torch.Generator().manual_seed(0)
        self.weights = [
            torch.randn(y.shape, generator=generator) if y.requires_grad else None
            for y in self.results
        ]
        pairs = zip(self.results, self.weights, strict=True)
        if terms := [(y.real * w).sum() for y, w in pairs if w is not None]:
            sum(terms).backward()
        self.after = copies

    def verify(self, results, gradients, written):
        for i, (found, wanted) in enumerate(zip(results, self.results, strict=True)):
            self.compare(found, wanted, f"result {i}")
        for i, x in enumerate(self.after):
            if x.requires_grad:
                wanted = (
                    torch.zeros_like(x) if x.grad is None else x.grad.to_dense().clone()
                )
                self.compare(gradients[i], wanted, f"gradient for argument {i}")
            self.compare(written[i], x, f"argument {i} after the call")

    def compare(self, found, wanted, what):
        if self.is_random:
            _assert_same_type(np.asarray(found), tensors.to_numpy(wanted), what)
        else:
            assert_close(found, wanted, self.tolerance, what)


def run(cases, varying=(), permuted=False):
    """Returns the arguments for each case's `verify`, and the ops used.

    An export and a compilation are dear, so the cases share them.
    """

    def shares(values, counts):
        values = iter(values)
        return [list(itertools.islice(values, count)) for count in counts]

    def together(*args):
        pairs = zip(cases, shares(args, taken), strict=True)
        return [case.fn(*own) for case, own in pairs]

    def given(x):
        order = layouts.channels_last(x.ndim)
        return layouts.tensor(x.transpose(order), order) if x.ndim > 2 else x

    def total(inputs, arrays, weights):
        merged = dict(enumerate(arrays)) | inputs
        values = map(given, merged.values()) if permuted else merged.values()
        results, written = layouts.plain(function(jax.random.key(0), *values))
        pairs = zip(results, weights, strict=True)
        terms = [jnp.sum(y.real * w) for y, w in pairs if w is not None]
        return sum(terms, 0.0), (results, written)

    args = [x for case in cases for x in case.args]
    taken = [len(case.args) for case in cases]
    function = convert(together, *args, varying=varying)
    arrays = [tensors.to_numpy(x) for x in args]
    weights = jax.tree.map(np.asarray, [w for case in cases for w in case.weights])
    inputs = {i: arrays[i] for i, x in enumerate(args) if x.requires_grad}
    differentiated = jax.grad(total, has_aux=True)
    gradients, (results, written) = checked(differentiated, inputs, arrays, weights)
    found = zip(
        shares(results, [len(case.results) for case in cases]),
        shares(map(gradients.get, range(len(args))), taken),
        shares((dict(enumerate(arrays)) | written).values(), taken),
        strict=True,
    )
    return list(found), {step.op for graph in function.graphs for step in graph.steps}


def assert_same(fn, *args, varying=(), permuted=False, grad=True, tolerance=1e-5):
    """Compares the results, and the gradients for all floats. Returns the ops used.

    With `permuted`, arguments of three axes or more come with their channels last.
    """
    args = [x.detach().requires_grad_(grad and x.is_floating_point()) for x in args]
    case = Case("", fn, args, tolerance)
    assert not case.is_random
    [found], ops = run([case], varying, permuted)
    case.verify(*found)
    return ops


def _assert_same_type(found, wanted, what):
    canonical = jax.dtypes.canonicalize_dtype
    assert found.shape == wanted.shape, what
    assert canonical(found.dtype) == canonical(wanted.dtype), what


def assert_close(found, wanted, tolerance, what):
    """Compares an array with a tensor."""
    found, wanted = np.asarray(found), tensors.to_numpy(wanted)
    _assert_same_type(found, wanted, what)
    if not jnp.issubdtype(wanted.dtype, jnp.inexact):
        np.testing.assert_array_equal(found, wanted, what)
        return
    found, wanted = (x.astype(np.result_type(x, np.float32)) for x in (found, wanted))
    scale = np.max(abs(wanted), where=np.isfinite(wanted), initial=1)
    np.testing.assert_allclose(
        found, wanted, tolerance, tolerance * scale, err_msg=what
    )
