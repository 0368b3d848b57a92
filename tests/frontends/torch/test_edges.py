"""What random samples miss: ties, kinks, poles, mixed dtypes and errors."""

import itertools
import math
import operator

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.frontends.torch import compare, samples
from tests.frontends.torch.compare import assert_same
from tff_xla._src.base.errors import CheckError
from tff_xla._src.frontends.torch import layouts

POINTS = torch.tensor([0, 0.5, 1, 2, 3, 6, 20, 100])
POINTS = torch.cat([POINTS, -POINTS[1:], torch.tensor([math.inf, -math.inf, math.nan])])

# XLA flushes the numbers next to 0, C++ does not say which integer a NaN is, `rrelu`
# draws, `prelu` has weights, `polar` needs a radius above 0, and the rest other floats.
LEFT_OUT = {"nextafter", "byte", "char", "short", "int", "long", "rrelu", "prelu"}
LEFT_OUT |= {"float_power", "polar", "bfloat16", "half"}


class AtPoints(compare.Case):
    """A gradient counts at finite points, if it and the value are numbers there."""

    def verify(self, results, gradients, _):
        found, wanted = np.asarray(results[0]), self.results[0].detach()
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-5, err_msg=self.name)
        finite = torch.stack(self.args).isfinite().all(0) & ~wanted.isnan()
        for found, x in zip(gradients, self.after, strict=True):
            if x.grad is not None:
                counts = (finite & x.grad.isfinite()).numpy()
                found, wanted = np.asarray(found)[counts], x.grad[counts]
                np.testing.assert_allclose(found, wanted, 1e-3, 1e-5, err_msg=self.name)


def assert_all(cases):
    found = []
    for case, outcome in zip(cases, compare.run(cases)[0], strict=True):
        try:
            case.verify(*outcome)
        except AssertionError as error:
            found.append(f"{case.name}: {error}")
    if found:
        pytest.fail("\n".join(found))


def functions(kind):
    """Returns PyTorch's pointwise functions of this kind, with their first options."""
    for name, op in samples.OPS.items():
        if isinstance(op, kind) and torch.float32 in op.supported_dtypes("cpu"):
            sample = next(iter(op.sample_inputs("cpu", torch.float32)))
            if name.removeprefix("nn.functional.") not in LEFT_OUT:
                yield name, op.op, sample


def test_functions_of_one_number():
    def at_points(name, fn):
        return AtPoints(name, fn, [POINTS.clone().requires_grad_()])

    cases = [
        at_points(name, lambda x, fn=fn, s=s: fn(x, *s.args, **s.kwargs))
        for name, fn, s in functions(samples.invocations.UnaryUfuncInfo)
    ]
    others = [
        *(F.hardswish, F.leaky_relu, F.hardtanh, F.softshrink, F.hardshrink),
        lambda x: F.gelu(x.clamp(max=1e3)),  # PyTorch's is NaN at infinity.
        *(lambda x, p=p: x**p for p in (0, 1, 2, 0.5, -0.5, -1, 1.5, 11)),
        lambda x: 0**x,
        lambda x: x.clamp(0, 1) + x.clamp(min=2) + x.clamp(max=-1),
        lambda x: x.logit(0.5),
        lambda x: F.threshold(x, 1, 5),
    ]
    assert_all(cases + list(itertools.starmap(at_points, enumerate(others))))


def test_functions_of_two_numbers():
    fixed = list(torch.cartesian_prod(POINTS, POINTS).T.contiguous())
    pairs = [x.clone().requires_grad_() for x in fixed]
    cases = [
        AtPoints(
            name,
            lambda x, y, fn=fn, s=s: fn(x, y, **s.kwargs),
            pairs if samples.OPS[name].supports_autograd else fixed,
        )
        for name, fn, s in functions(samples.invocations.BinaryUfuncInfo)
    ]
    others = [
        lambda x, y: x.clamp(y, torch.ones_like(y)),
        lambda x, y: x.clamp(torch.ones_like(y), y),
        *(
            lambda x, y, loss=loss: loss(x, y, reduction="none")
            for loss in (F.l1_loss, F.smooth_l1_loss, F.huber_loss)
        ),
    ]
    assert_all(cases + [AtPoints(*x, pairs) for x in enumerate(others)])


def test_ties_and_zeros_along_an_axis():
    def fn(x, p):
        labels = torch.tensor([0.0, 1, 0, 1, 0.5])
        return [
            *(x.max(), x.min(), x.median(), x.amax(1), x.amin(0), x.argmax(1)),
            *(x.max(1), x.min(0), x.cummax(1), x.median(1)[0].detach()),
            *(x.sort(dim=1, descending=d, stable=True) for d in (False, True)),
            *(x.norm(p, 1) for p in (0, 0.5, 1, 2, 3, math.inf, -math.inf)),
            *(torch.cdist(x, x, p) for p in (1, 2, 3, math.inf)),
            *(x.std(1), x.prod(1), x.cumprod(1), F.pdist(x), torch.dist(x, x)),
            *(F.cosine_similarity(x, x.flip(0), eps=0.1), x.renorm(2, 0, 1)),
            x.scatter_reduce(1, x.long().abs(), x, "amax", include_self=False),
            x.scatter(1, x.long().abs(), x),
            F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
            F.binary_cross_entropy(p, labels, reduction="none"),
        ]

    x = torch.tensor([[0.0, 0, 0, 0], [2, -2, 2, 1], [1, 1, 1, 1], [0, -2, 0, 2]])
    assert_same(fn, x, torch.tensor([0.0, 1, 1, 0, 0.5]))


def test_the_gradient_finds_an_extreme_that_xla_could_round_in_two_ways():
    def fn(x):
        x = x + 0.3 * x[-1]
        x = x + 0.3 * x[::2].sum(0)
        return x.amin(0), x.max(), x.norm(math.inf, 0), x.median(), x.cummax(0)

    torch.manual_seed(0)
    x = torch.randn(3, 5, 4)
    weights = torch.randn(5, 4)
    function = compare.convert(fn, x.requires_grad_())

    def total(x):
        results = jax.tree.leaves(layouts.plain(function(jax.random.key(0), x)[0]))
        return sum((y * weights.numpy()).sum() for y in results[:-1])

    *results, (running, _) = fn(x)
    sum((y * weights).sum() for y in (*results, running)).backward()
    found = jax.jit(jax.grad(total))(x.detach().numpy())  # With XLA's optimisations.
    compare.assert_close(found, x.grad, 1e-5, "gradient")


def test_a_nan_ranks_above_all_numbers():
    def fn(x):
        x = x / x.abs()  # A NaN that the hardware makes may have either sign.
        return [
            *(x.max(1), x.min(1), x.amax(1), x.median(1)[0], x.median(), x.cummax(1)),
            *(x.sort(dim=1, descending=d, stable=True) for d in (False, True)),
            *(x.topk(2, largest=largest)[0] for largest in (False, True)),
            *(x.nansum(1), x.nanmean(1), x.logsumexp(1), x.bool()),
        ]

    assert_same(fn, torch.tensor([[1.0, 0, -1, 0], [-1, 1, 1, -1]]), grad=False)


def test_integers_of_either_sign():
    def fn(x, y):
        return [
            *(x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y),
            *(x**y, x**2, 2 ** y.abs(), x // -2, -7 % y, x >> y.abs(), x << 2, ~x),
            *((x / 2).long(), (x / 2).round(), x.byte(), x.byte() - 9, x.byte().sum()),
            *(x[y], x.clamp(-1.5, 2), x.topk(2, largest=False)[0]),
        ]

    pairs = torch.cartesian_prod(torch.arange(-7, 8), torch.tensor([-3, -2, -1, 1, 2]))
    assert_same(fn, *pairs.T)


def test_gradients_pass_indices_that_were_computed_in_64_bits():
    def fn(x, i):
        j = i * 2**33 // 2**33
        rows = j[:, None].expand(-1, 3)
        return [
            *(x[j], x[j, j], x.index_select(0, j), x.gather(0, rows), x.take(j)),
            *(x.index_put((j,), x), x.index_add(0, j, x), x.scatter(0, rows, x)),
            *(x.scatter_reduce(0, rows, x, how) for how in ("mean", "amin")),
            *(F.embedding(j, x, 0, scale_grad_by_freq=True), F.embedding_bag(rows, x)),
            *(F.cross_entropy(x, j, x[0].detach()), x.kthvalue(2), x.cummin(0)),
            x.masked_scatter(x > 0, x),
        ]

    torch.manual_seed(0)
    assert_same(fn, torch.randn(3, 3), torch.tensor([2, 0, 1]))


def test_each_kind_of_op_takes_integers_of_64_bits():
    def fn(i):
        x = i * 2**33
        results = [
            *(*x.max(0), *x.min(1), x.amax(), x.median(), *x.sort(), *x.topk(2)),
            *(x.cumsum(0), *x.cummax(1), x.sum(), (x >> 33).prod(), x.abs(), x.sign()),
            *(x.index_add(0, i[0], x), x.scatter(0, i, x), x.gather(0, i), x[i[0]]),
            *(x.scatter_reduce(0, i, x, "amin"), F.pad(x, (1, 1)), x.tril(), x.flip(0)),
            *(torch.bucketize(x, x[0].sort()[0]), x.clamp(5, 2**34 - 1), x.any() * x),
            *(x.roll(1), x.slice_scatter(x[:1], 0, 2), (x >> 33).cumprod(0), x[0] @ i),
        ]
        return [y % 1009 for y in results]

    assert_same(fn, torch.tensor([[2, 0, 1], [1, 2, 0], [0, 1, 2]]))


def test_dtypes_are_promoted_as_in_pytorch():
    def fn(*vectors):
        others = [*vectors, *(x[2] for x in vectors), True, 257, 2.5]
        return [
            op(x, y)
            for op in (operator.add, operator.ge)
            for x, y in itertools.product(vectors, others)
        ]

    dtypes = torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float32
    x = torch.tensor([0, 1, 2.51, 255, 257])
    assert_same(fn, *(x.to(d) for d in dtypes), grad=False, tolerance=4e-3)


def test_writes_through_views_and_masks():
    def fn(x, y):
        x = x.clone()
        x[x > 1] = 0.5
        x[y[:, 0, 0] > 0] = y[0]
        x[:, y[0] > 0] = y[:, :1, 0]
        x[1:, ::2].mul_(y[1:, ::2])
        x.transpose(0, 2)[-1].add_(1)
        x.diagonal(0, 1, 2).zero_()
        x[[0, -1], :, [-2, 1]] += y[:2, :, 0]
        x.narrow(2, 2, 2).copy_(y[0, 0, 0])
        return x, x.half().view(torch.int16)

    torch.manual_seed(0)
    assert_same(fn, torch.randn(3, 4, 4), torch.randn(3, 4, 4), permuted=True)


@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda x, i: x[i - 4], "out of range in PyTorch's `index`"),
        (lambda x, i: x.gather(0, i - 1), "`gather`"),
        (lambda x, i: x.scatter(0, i + 1, 1), "`scatter`"),
        (lambda x, i: F.one_hot(i, 2), "`one_hot`"),
        (lambda x, i: 4 // i, "divided by zero"),
        (lambda x, i: F.binary_cross_entropy(x + 1, x), "between 0 and 1"),
    ],
)
def test_what_pytorch_raises_for_is_an_error(fn, message):
    args = torch.ones(3), torch.arange(3)
    with pytest.raises((IndexError, RuntimeError)):
        fn(*args)
    function = compare.convert(fn, *args)
    with pytest.raises(CheckError, match=message):
        compare.checked(function, jax.random.key(0), *(x.numpy() for x in args))
