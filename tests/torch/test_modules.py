"""`Model.to_module`, for PyTorch."""

import copy

import optax
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tff_xla import learning

X = torch.randn(4, 2, 3, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 2, bias=False).to(memory_format=torch.channels_last)
        self.norm, self.drop = nn.BatchNorm2d(2), nn.Dropout().eval()
        self.first, self.last = nn.Linear(12, 12), nn.Linear(12, 12)
        self.last.weight = self.first.weight
        self.pruned = prune.l1_unstructured(nn.Linear(12, 3), "weight", 0.5)
        self.head = parametrizations.weight_norm(nn.Linear(3, 1))
        self.scale = nn.Parameter(torch.rand(12).bfloat16(), requires_grad=False)
        self.register_buffer("exact", torch.tensor(0.1, dtype=torch.float64))

    def forward(self, x):
        x = self.drop(self.norm(self.conv(x))).flatten(1) * self.scale
        return self.head(self.pruned(self.last(self.first(x).tanh())))


def loss(net, x):
    return ((net(x) - 1) ** 2).mean()


def test_the_copy_is_the_module_after_pytorchs_own_step():
    torch.manual_seed(0)
    net = Net()
    before = copy.deepcopy(net.state_dict())
    model = learning.from_torch(net, loss, X)
    net.eval()  # What counts is the module as it was.
    process = learning.fed_avg(model, optax.sgd(0.1), batch_size=4)
    got = model.to_module(process.next(process.initialize(), [X])[0])
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert got.norm.training and not got.drop.training and not net.norm.training
    assert got.last.weight is got.first.weight and got.exact.item() == 0.1
    assert got.conv.weight.stride() == net.conv.weight.stride()

    net.norm.train()
    loss(net, X).backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    torch.testing.assert_close(got.state_dict(), net.state_dict())
    torch.testing.assert_close(got.eval()(X), net.eval()(X))
    assert [x.requires_grad for x in got.parameters()] == [
        x.requires_grad for x in net.parameters()
    ]
    with pytest.raises(ValueError, match="not one of this model"):
        model.to_module(process.initialize()._replace(params={"weight": 0.0}))


def test_a_loss_for_each_example_and_rows_that_are_picked_as_transformers_does():
    def losses(net, batch):
        logits = net(batch[0])
        rows = torch.arange(len(logits))[:, None][:]
        logits = logits[rows, torch.arange(3)[None]]
        options = {"reduction": "none", "label_smoothing": 0.1}
        nll = nn.functional.nll_loss(logits, batch[1], reduction="none")
        return nn.functional.cross_entropy(logits, batch[1], **options), {"nll": nll}

    net, batch = nn.Linear(24, 3), (X.flatten(1), torch.tensor([2, 0, 1, 2]))
    model = learning.from_torch(net, losses, batch)
    got = learning.Evaluation(model, batch_size=3)(
        model, learning.population(batch, [0] * 4)
    )
    want, metrics = losses(net, batch)
    assert got["loss"] == pytest.approx(want.mean().item(), abs=1e-5)
    assert got["nll"] == pytest.approx(metrics["nll"].mean().item(), abs=1e-5)
