"""The rules on clients of several sizes, where they are traced and then padded."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tff_xla
from tests.frontends.torch import compare
from tff_xla._src.frontends.torch import layouts


def reductions(x):
    return [
        *(f(x, 0) for f in (torch.mean, torch.amax, torch.logsumexp, torch.prod)),
        *(f(x, 0)[0] for f in (torch.max, torch.median, torch.sort, torch.cummax)),
        *(f(x, 0) for f in (torch.cumsum, torch.softmax, torch.argmin)),
        x.var(0, correction=0),
        x.std(),
        x.norm(3, 0),
        x.median(),
        x.topk(1, 0)[0],
        (x > 0).all(0),
        torch.cdist(x, x),
        F.binary_cross_entropy(x.sigmoid(), (x > 0).float()),
        F.smooth_l1_loss(x, x.detach().flip(0)),
    ]


def shapes(x):
    n = x.shape[0]
    y = x.clone()
    y[::2] = 1 - x[::2]
    y[-1, 1:] += x[0, :2]
    return [
        y,
        *(x[1:], x[:-1], x[-2:], x[:2], x[1::2], x[n // 2 :], x[-n], x[n - 1]),
        *(x.flip(0), x.roll(1, 0), x.roll(n // 2, 0), x.roll(2), x.repeat(2, 2)),
        *(x.T.reshape(-1), x[:1].expand(n, -1), x.repeat_interleave(2, 0)),
        *(torch.cat([x, x[:1], x]), F.pad(x, (1, 0, n % 2, 1), value=3)),
        *((x @ x.T).triu(1), (x @ x.T).diagonal(), x[:, 0].diag_embed()),
        x[:, :1].squeeze().sum(-1),
    ]


def indices(x):
    n = len(x)
    rows, best = torch.arange(n), x.argmax(1)
    y = x.clone()
    y[x < 0] = 2
    y[rows, best] = -x[:, 0]
    return [
        y,
        *(x[rows // 2], x[-1 - rows, best], x.index_select(0, rows % 2)),
        *(x.gather(1, best[:, None]), x.gather(0, x.argsort(0)), F.one_hot(best, 3)),
        x.scatter(1, best[:, None], x[:, :1] * 2),
        x.new_zeros(3, 3).index_add(0, best, x),
        x.new_zeros(3).scatter_reduce(0, best, x[:, 0], "amax", include_self=False),
        x.masked_scatter(x > 0, x * 3),
        F.embedding_bag(best.repeat(2), x[0].diag(), 2 * rows, mode="max"),
        *(
            torch.eye(n),
            torch.full((n, 2), n),
            torch.arange(n, 0, -2) / n,
            rows < n - 1,
        ),
        *(torch.arange(0.5, n), x.clamp(max=n), x**2 / n**0.5, torch.isin(best, rows)),
    ]


@pytest.mark.parametrize("fn", [reductions, shapes, indices])
def test_each_client_gets_pytorchs_results_and_gradients(fn, compiled):
    generator = torch.Generator().manual_seed(0)
    clients = [torch.randn(n, 3, generator=generator) for n in (4, 1, 2, 3)]
    function = compare.convert(fn, clients[0].clone().requires_grad_(), varying=[0])

    def total(x):
        results = layouts.plain(function(jax.random.key(0), x)[0])
        return sum(jnp.sin(y).sum() for y in results), results

    rows = fl.TensorType(np.float32, [None, 3])

    @fl.federated_computation(fl.FederatedType(rows, fl.CLIENTS))
    def program(data):
        return fl.federated_map(
            tff_xla.computation(jax.grad(total, has_aux=True)), data
        )

    found = program([x.numpy() for x in clients])
    for x, (gradient, results) in zip(clients, found, strict=True):
        wanted = fn(x.requires_grad_())
        sum(y.sin().sum() for y in wanted).backward()
        pairs = zip([*results, gradient], [*wanted, x.grad], strict=True)
        for i, (ours, theirs) in enumerate(pairs):
            compare.assert_close(ours, theirs, 1e-5, f"result {i} for {len(x)} rows")
