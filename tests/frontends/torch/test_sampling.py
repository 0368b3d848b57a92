"""Random ops have PyTorch's distributions."""

import jax
import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F

from tests.frontends.torch import compare


def draws(x):
    n, weights = len(x), torch.tensor([0.1, 0, 2, 1])
    return [
        *(torch.rand(n), torch.rand_like(x), x.clone().uniform_(-2, 3)),
        *(torch.randn(n), torch.randn_like(x), x.clone().normal_(1, 3)),
        *(torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(2.0, 0.5, (n,))),
        *(torch.randint(3, (n,)), torch.randint(-2, 2, (n,)), torch.randint_like(x, 4)),
        *(torch.bernoulli(x), x.clone().bernoulli_(0.8), x.clone().bernoulli_(x / 2)),
        *(x.clone().exponential_(3), F.rrelu(-x, training=True)),
        torch.randperm(n).diff(),
        torch.multinomial(weights, n, True),
        torch.multinomial(weights.expand(n, 4), 2)[:, 1],
        F.gumbel_softmax(weights.expand(n, 4), 0.5)[:, 2],
        F.alpha_dropout(x, 0.3, True).round(decimals=3),
        torch.rand(n) - torch.rand(n),  # Each call has a key of its own.
    ]


def test_distributions():
    torch.manual_seed(0)
    x = torch.full((4000,), 0.3)
    found, _ = compare.checked(compare.convert(draws, x), jax.random.key(0), x.numpy())
    for i, (ours, theirs) in enumerate(zip(found, draws(x), strict=True)):
        ours, theirs = (np.array(y.tolist()).round(5) for y in (ours, theirs))
        assert scipy.stats.ks_2samp(ours, theirs).pvalue > 1e-3, i
