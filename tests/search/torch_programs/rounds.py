"""One round of FedAvg, by `tff_xla.learning` and by a plain loop."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np
import optax
import torch

from tff_xla import learning

_RATE = 0.02


@dataclasses.dataclass
class Job:
    """Both ways take the clients' sizes, and return the weights' changes."""

    net: torch.nn.Module
    loss: Callable
    example: tuple[int, ...]
    tokens: bool
    batch_size: int

    def compiled(self, sizes):
        x, y = self._data(sizes)
        model = learning.from_torch(self.net, self.loss, (x, y))
        process = learning.fed_avg(
            model, optax.sgd(_RATE), batch_size=self.batch_size, shuffle=False
        )
        rows = np.split(np.arange(len(y)), np.cumsum(sizes)[:-1])
        clients = learning.population((x.numpy(), y.numpy()), rows)
        state, _ = process.next(process.initialize(), clients)
        return self._changes(model.to_module(state))

    def expected(self, sizes):
        x, y = self._data(sizes)
        total = {}
        for own in zip(x.split(sizes), y.split(sizes), strict=True):
            net = copy.deepcopy(self.net)
            optimizer = torch.optim.SGD(net.parameters(), _RATE)
            for batch in zip(*(z.split(self.batch_size) for z in own), strict=True):
                optimizer.zero_grad()
                self.loss(net, batch).mean().backward()
                optimizer.step()
            for name, change in self._changes(net).items():
                total[name] = total.get(name, 0) + change * (len(own[1]) / len(y))
        return total

    def _data(self, sizes):
        torch.manual_seed(1)
        shape = sum(sizes), *self.example
        x = torch.randint(6, shape) if self.tokens else torch.randn(shape)
        return x, torch.randint(4, shape[:1])

    def _changes(self, net):
        """Dividing by the rate gives them the size of a gradient."""
        before = self.net.state_dict()
        return {
            name: ((x - before[name]) / _RATE).numpy()
            for name, x in net.state_dict().items()
            if x.is_floating_point()
        }
