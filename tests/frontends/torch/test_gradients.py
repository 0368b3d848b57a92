"""What an export alone would lose: stopped and custom gradients, and int64."""

import torch
from torch.utils.checkpoint import checkpoint

from tests.frontends.torch.compare import assert_same

X = torch.linspace(-2, 2, 12).view(4, 3)


def test_gradients_stop_where_pytorchs_do():
    @torch.no_grad()
    def teacher(x):
        with torch.enable_grad():
            tracked = x * x
        return x.T.exp(), tracked

    def fn(x):
        written, rebound, cut, sliced = x * 2, x * 3, x * 4, x * 5
        with torch.no_grad():
            written[0] = 7
            written += 1
            same = sliced.float().contiguous()  # These return the tensor itself.
        old = rebound.data
        rebound.data = rebound.round()
        sliced.detach()[1].clamp_(-1, 1)
        cut.detach_()
        fixed, tracked = teacher(x)
        again = checkpoint(torch.sin, x, use_reentrant=False)
        parts = written, rebound, cut, sliced, old, fixed.T, tracked, x.data, again
        return [part * x for part in (*parts, same)]

    assert_same(fn, X)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -ctx.scale * g.clamp(-0.5, 0.5), None


class Signs(torch.autograd.Function):
    @staticmethod
    def forward(x, w):
        return x.sign() * w, x.exp(), x.argmax(1)

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[0], outputs[1])

    @staticmethod
    def backward(ctx, g, h, _):
        x, y = ctx.saved_tensors
        passed = g.clone()
        passed[x.abs() > 1] = 0
        return passed + h * y / len(x), g * 3


reverse = Reversed.apply


def test_a_function_keeps_its_backward():
    def fn(x, w):
        signs, other, best = Signs.apply(reverse(x * w, 0.3), w)
        return signs.relu_() * x, other, best, reverse(x.detach(), 1.0)

    assert_same(fn, X, X[0], varying=[0])


def test_int64_arithmetic_is_exact():
    primes = torch.tensor([2654435761, 3, 2**40 + 1])

    def fn(ids, table):
        hashed = (ids * primes) % 4
        return (
            table[hashed],
            (ids + ids) // 2**20,
            ((ids << 20) ^ ids) % 1000003,
            (ids * 6364136223846793005 + 1) >> 40,
            ids.sum().float(),
            ids.cumsum(1) > 2**31,
            (table * 1e10).long() // 2**20,
            ids < 2**40,
            (-ids).abs().max() // 4,
            ids[:, 1:],
        )

    ids = torch.tensor([[2**31 - 1, 2**30, 5], [-(2**31), 7, 123456789]])
    assert_same(fn, ids, X, varying=[0])
