"""What research code does beside layers: it acts as in PyTorch, or is refused."""

import copy

import jax
import numpy as np
import pytest
import torch
from torch import distributions, nn

from tests import ways
from tests.frontends.torch import compare
from tests.frontends.torch.compare import assert_same
from tests.frontends.torch.rounds import assert_same_round, classify, examples
from tff_xla import learning


def decaying(net):
    net.scale = net.scale * 0.5
    return net.scale


def counting_in_a_tensor(net):
    net.steps = getattr(net, "steps", torch.zeros(())).add_(1)
    return net.steps


def counting_beside_a_cache(net):
    net.ones, net.counts["steps"] = torch.ones(1), net.counts["steps"] + 1
    return net.ones * (net.counts["steps"] > 50)


def drawing_once(net):
    net.mask = getattr(net, "mask", torch.rand(1))
    return net.mask


def filling_once(net):
    if not hasattr(net, "first"):
        net.first = torch.zeros(2)
        net.first[:1][0] = net.bias.detach()[0]
    return net.first


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (decaying, "carries a tensor"),
        (counting_in_a_tensor, "carries a tensor"),
        (counting_beside_a_cache, "`steps` changes"),
        (drawing_once, "earlier call"),
        (filling_once, "earlier call"),
        (lambda net: net.view.sum(), "shares its memory with `weight`"),
        (lambda net: torch.manual_seed(0) and 1, "seeds PyTorch"),
        (lambda net: torch.rand(1, generator=torch.Generator()), "`Generator`"),
        (lambda net: 2 if torch.rand([]) < 0.5 else 1, "`bool` makes"),
    ],
)
def test_what_would_differ_between_steps_is_refused(factor, message):
    net = nn.Linear(2, 1)
    net.scale, net.counts, net.view = torch.ones(1), {"steps": 0}, net.weight.t()
    with pytest.raises(ValueError, match=message):
        learning.from_torch(net, lambda net, x: net(x) * factor(net), np.ones((3, 2)))


def test_a_loss_that_counts_its_calls_is_refused():
    class WarmUp:
        steps = 0

        def __call__(self, net, x):
            self.steps += 1
            return net(x) * (self.steps > 50)

    def closure(net, x):
        nonlocal steps
        return net(x) * ((steps := steps + 1) > 50)

    steps = 0
    for loss in WarmUp(), closure:
        with pytest.raises(ValueError, match="steps` changes"):
            learning.from_torch(nn.Linear(2, 1), loss, np.ones((3, 2)))


def test_the_order_of_a_dict_and_a_narrowed_double_are_refused():
    batch = {"x": np.ones((3, 2)), "label": np.ones((3, 2))}
    with pytest.raises(ValueError, match="by name"):
        learning.from_torch(nn.Linear(2, 1), lambda net, b: net(*b.values()), batch)
    with pytest.raises(ValueError, match="`weight` is float64"):
        learning.from_torch(nn.Linear(2, 1).double(), lambda net, b: net(b["x"]), batch)


def test_parameters_that_share_memory_are_refused():
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    net[1].weight = nn.Parameter(net[0].weight.t())
    with pytest.raises(ValueError, match=r"`0.weight` shares .* with `1.weight`"):
        learning.from_torch(net, lambda net, x: net(x), np.ones((3, 2)))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, max_norm=1.5)
        self.left, self.right = map(nn.Parameter, torch.rand(4, 2).unbind(1))
        self.left.decays = True
        self.ramp, self.moved, self.cast = None, torch.rand(4), torch.rand(4)

    def forward(self, ids):
        x = self.embed(ids).sum(1)
        if self.ramp is None:
            self.ramp, self.width = torch.arange(4) / 4, 4
        self.ones, self.moved = torch.ones(4), self.moved.to(x.device)
        self.cast = self.cast.type_as(x)
        if torch.rand([]) < 0.0:
            return x
        decay = sum(p.square() for p in self.parameters() if hasattr(p, "decays"))
        fixed = copy.deepcopy(self.right) * self.cast
        return x * self.ramp * self.ones + self.moved * self.right * fixed + decay


def test_caches_flags_and_max_norm():
    torch.manual_seed(0)
    with ways.compiled(1):
        assert_same_round(Cached(), classify, examples(2, tokens=9, sizes=[1, 6]))


def test_distributions_check_their_arguments():
    def fn(mean, scale):
        normal = distributions.Normal(mean, scale)
        divergence = distributions.kl_divergence(normal, distributions.Normal(0, 1))
        choice = distributions.Categorical(logits=mean)
        return divergence, normal.log_prob(scale), choice.entropy()

    x = torch.linspace(0.5, 2, 6).view(2, 3)
    assert_same(fn, x - 1, x, varying=[0, 1])
    with pytest.raises(ValueError, match="out of its range"):
        compare.checked(
            compare.convert(fn, x, x), jax.random.key(0), x.numpy(), -x.numpy()
        )
