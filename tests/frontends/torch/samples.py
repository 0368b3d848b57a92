"""PyTorch's own samples of calls, from the tables that its tests use."""

import contextlib
from unittest import mock

import torch

# PyTorch has no public name for these.
from torch.testing._internal import common_methods_invocations as invocations
from torch.testing._internal import common_modules
from torch.utils import _pytree as pytree

from tests.frontends.torch.compare import Case

_TOLERANCES = {torch.bfloat16: 3e-2}


def _names(text):
    return tuple(text.split())


# The starts of the names of ops that tff_xla refuses, by the reason.
LEFT_OUT = {
    "their shapes or Python values depend on the data": _names("""
        allclose argwhere bincount combinations corrcoef cov equal histogram item
        masked_select nanquantile nonzero quantile unique nn.functional.ctc_loss
        nn.CTCLoss nn.functional.gaussian_nll_loss nn.GaussianNLLLoss
    """),
    "they read or leave memory as it is": _names("""
        as_strided empty new_empty resize_ to_sparse sparse
    """),
    "they factor matrices": _names("""
        cholesky geqrf logdet lu matrix_exp norm.nuc ormqr pca_lowrank pinverse qr svd
        triangular_solve linalg.cholesky linalg.cond linalg.det linalg.eig
        linalg.householder linalg.inv linalg.ldl linalg.lstsq linalg.lu linalg.matrix_
        linalg.norm linalg.pinv linalg.qr linalg.slogdet linalg.solve linalg.svd
        linalg.tensor
    """),
    "models hardly use them": _names("""
        angle polygamma special.polygamma addbmm
        cauchy chalf frexp gcd geometric hash_tensor histc i0 igamma index_reduce istft
        lcm log_normal masked. mode nanmedian put scatter_reduce.prod signal.
        special.airy special.bessel special.chebyshev special.erfcx special.hermite
        special.i0 special.i1 special.laguerre special.legendre special.modified
        special.scaled special.shifted special.spherical special.zeta grid_sampler_3d
        nn.functional.fractional nn.Fractional nn.LinearCrossEntropyLoss
        nn.functional.linear_cross_entropy
    """),
    "users do not call them": _names("""
        _batch _chunk _native _segment _softmax_backward _unsafe bmm.triton jiterator
        max_pool2d_with_indices_backward native_ torch._scaled torch.ops.aten._flash
        torch.ops.aten._efficient nn.Lazy
    """),
}
_PREFIXES = sum(LEFT_OUT.values(), ())
OPS = {
    op.full_name: op
    for op in invocations.op_db
    if not op.full_name.startswith(_PREFIXES)
}
MODULES = {
    info.name: info
    for info in common_modules.module_db
    if not info.name.startswith(_PREFIXES)
}


@contextlib.contextmanager
def unseeded():
    """The samples of random ops reset the generator, which would hide their draws."""
    with mock.patch.object(
        invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)
    ):
        yield


def case(name, fn, args, kwargs, dtype):
    """Makes each tensor among the arguments an input."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def call(*tensors):
        filled = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten(filled.values(), structure)
        return fn(*args, **kwargs)

    inputs = [
        x.detach().contiguous().clone().requires_grad_(x.requires_grad)
        for x in map(leaves.__getitem__, places)
    ]
    made = Case(name, call, inputs, _TOLERANCES.get(dtype, 1e-4))
    made.arguments = args, kwargs
    return made


def _is_refused(name, sample):
    """Tells whether a sample of a supported op reads values, or has a rare option."""
    args = sample.input, *sample.args
    tensors = [x for x in pytree.tree_leaves(args[1:]) if isinstance(x, torch.Tensor)]
    options = sample.kwargs
    match name.removeprefix("nn.functional."):
        case "narrow" | "tensor_split" | "repeat_interleave":
            return bool(tensors) or isinstance(options.get("repeats"), torch.Tensor)
        case "__getitem__" | "index_put":
            return any(x.dtype in (torch.bool, torch.uint8) for x in tensors)
        case "one_hot":
            return options["num_classes"] < 0
        case "embedding" | "embedding_bag":
            return bool(options.get("max_norm") or options.get("scale_grad_by_freq"))
        case "grid_sample":
            return sample.input.ndim == 5
        case "multilabel_margin_loss":
            return sample.input.ndim < 2  # As in `of_module`.
        case "scatter":
            return "multiply" in options.values()
    return False


def of_op(name, dtype, choose):
    op = OPS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return
    grad = op.supports_autograd and dtype.is_floating_point
    grad = grad and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = enumerate(op.sample_inputs("cpu", dtype, requires_grad=grad))
    for number, x in choose([x for x in samples if not _is_refused(name, x[1])]):
        label = f"{name} {dtype} {number}"
        yield case(label, op.op, (x.input, *x.args), x.kwargs, dtype)


def of_module(name, training, choose):
    info, dtype = MODULES[name], torch.float32
    if not (training or info.train_and_eval_differ):
        return
    torch.manual_seed(0)
    samples = info.module_inputs_func(info, "cpu", dtype, True, training)
    for number, x in choose(list(enumerate(samples))):
        made, given = x.constructor_input, x.forward_input
        if name == "nn.MultiLabelMarginLoss" and given.args[0].ndim < 2:
            continue  # Without a batch axis, PyTorch's export gives another shape.
        module = info.module_cls(*made.args, **made.kwargs).train(training)
        weights = dict(module.named_parameters()) | dict(module.named_buffers())
        args = module, weights, given.args, given.kwargs
        label = f"{name} {'training' if training else 'evaluation'} {number}"
        yield case(label, torch.func.functional_call, args, {}, dtype)
