"""Compares a round of FedAvg with a plain PyTorch loop."""

import copy

import jax
import numpy as np
import optax
import torch
import torch.nn.functional as F

import tff_xla
from tff_xla import learning

RATE = 0.05


def classify(net, batch):
    logits = net(batch[0])
    logits = getattr(logits, "logits", logits)
    return F.cross_entropy(logits.flatten(0, -2), batch[1].flatten())


def examples(*shape, sizes=(1, 7, 5, 2), tokens=0, labels=(), classes=4):
    """Returns each client's float64 or int64 inputs, and its labels."""
    rng = np.random.default_rng(0)

    def inputs(n):
        return (
            rng.integers(tokens, size=(n, *shape))
            if tokens
            else rng.normal(size=(n, *shape))
        )

    return [(inputs(n), rng.integers(classes, size=(n, *labels))) for n in sizes]


def batches(client, size):
    def cut(x, start):
        x = torch.as_tensor(x[start : start + size])
        return x.float() if x.is_floating_point() else x

    count = len(jax.tree.leaves(client)[0])
    starts = range(0, count, size)
    return [jax.tree.map(lambda x, i=i: cut(x, i), client) for i in starts]


def in_pytorch(net, loss, clients, batch_size):
    """Trains `net` itself, and returns the mean of the clients' weights and losses."""
    start, total, losses = copy.deepcopy(net.state_dict()), {}, 0
    sizes = [len(jax.tree.leaves(client)[0]) for client in clients]
    for client, size in zip(clients, sizes, strict=True):
        net.load_state_dict(start)
        optimizer = torch.optim.SGD(net.parameters(), RATE)
        for batch in batches(client, batch_size):
            optimizer.zero_grad()
            value = loss(net, batch).mean()
            value.backward()
            optimizer.step()
            losses += value.item() * len(jax.tree.leaves(batch)[0]) / sum(sizes)
        for name, x in net.state_dict().items():
            total[name] = total.get(name, 0) + x.double() * size / sum(sizes)
    return total, losses


def trained(model, clients, batch_size=4):
    process = learning.fed_avg(
        model, optax.sgd(RATE), batch_size=batch_size, shuffle=False
    )
    people = tff_xla.Population(dict(enumerate(clients)))
    return process.next(process.initialize(), people)


def assert_same_round(net, loss, clients, batch_size=4, tolerance=1e-3):
    """The tolerance is a share of the weights' change. Returns the model."""
    before = copy.deepcopy(net.state_dict())
    model = learning.from_torch(net, loss, clients[0])
    state, metrics = trained(model, clients, batch_size)
    found = model.to_module(state).state_dict()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    wanted, mean_loss = in_pytorch(net, loss, clients, batch_size)
    np.testing.assert_allclose(metrics["loss"], mean_loss, rtol=tolerance)
    for name, x in wanted.items():
        x = x if before[name].is_floating_point() else x.round()
        allowed = tolerance * (x - before[name]).abs().max() + 1e-6 * (
            1 + x.abs().max()
        )
        assert (found[name] - x).abs().max() <= allowed, name
    return model
