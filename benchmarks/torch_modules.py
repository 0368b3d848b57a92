"""The jobs and the LSTM through `learning.from_torch`, as a user writes them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tff_xla
from benchmarks import field_models
from benchmarks import field_workloads as field
from benchmarks.field_workloads import Job
from benchmarks.workloads import Round, Workload
from tff_xla import learning


def _dense(*widths: int) -> list[nn.Module]:
    pairs = itertools.pairwise(widths)
    return [x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())][:-1]


def _cnn(job: Job) -> nn.Module:
    first = nn.Conv2d(1, 32, 3), nn.ReLU()
    second = nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), *_dense(9216, 128, job.classes))


def _lenet(job: Job) -> nn.Module:
    first = nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    head = _dense(256, 120, 84, job.classes)
    return nn.Sequential(*first, *second, nn.Flatten(), *head)


class _Residual(nn.Module):
    def __init__(self, layer: Callable[..., nn.Module], old: int, new: int) -> None:
        super().__init__()
        self.first, self.second = layer(old, new, 3, new // old), layer(new, new, 3, 1)
        self.shortcut = nn.Identity() if old == new else layer(old, new, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x).relu_())
        y += self.shortcut(x)
        return y.relu_()


def _resnet(job: Job) -> nn.Module:
    def layer(old: int, new: int, size: int, stride: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(old, new, size, stride, size // 2, bias=False),
            nn.BatchNorm2d(new, momentum=0.01)
            if job.model == "resnet20"
            else nn.GroupNorm(2, new, 1e-6),
        )

    widths = field.RESNETS[job.model]
    return nn.Sequential(
        layer(3, widths[0], 3, 1),
        nn.ReLU(inplace=True),
        *(_Residual(layer, *two) for two in itertools.pairwise([widths[0], *widths])),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], job.classes),
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, 1e-6)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm2 = nn.LayerNorm(width, 1e-6)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        q, k, v = (
            f(y).unflatten(2, (field.GPT_HEADS, -1)).transpose(1, 2)
            for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class _Gpt(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.words = nn.Embedding(job.vocabulary, field.GPT_WIDTH)
        self.places = nn.Embedding(job.features[0], field.GPT_WIDTH)
        blocks = (_Block(field.GPT_WIDTH) for _ in range(field.GPT_BLOCKS))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(field.GPT_WIDTH, 1e-6))

    def forward(self, text: Tensor) -> Tensor:
        x = self.words(text) + self.places(torch.arange(text.shape[1]))
        return F.linear(self.blocks(x), self.words.weight)


class _Recommender(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.items = nn.Embedding(job.vocabulary, 32)
        self.head = nn.Sequential(*_dense(32, 64, job.classes))

    def forward(self, items: Tensor) -> Tensor:
        return self.head(self.items(items).mean(1))


class _Lstm(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        (characters, width), (_, hidden), *_ = workload.weight_shapes
        self.embed = nn.Embedding(characters, width)
        self.lstm = nn.LSTM(width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, characters)
        self.lstm.bias_ih_l0.requires_grad_(False).zero_()  # Flax has one bias.

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(text))[0])


_MODULES: dict[str, Callable[[Any], nn.Module]] = {
    "mlp": lambda job: nn.Sequential(*_dense(784, 200, 200, job.classes)),
    "cnn": _cnn,
    "lenet": _lenet,
    "resnet20": _resnet,
    "resnet18": _resnet,
    "gpt": _Gpt,
    "recommender": _Recommender,
    "lstm": _Lstm,
}


def _as_in_flax(net: nn.Module) -> Iterator[Tensor]:
    """Yields a view of each trained weight, with its elements in Flax's order."""
    channels = 1
    for layer in net.modules():
        own = [x.detach() for x in layer.parameters(recurse=False) if x.requires_grad]
        if isinstance(layer, nn.Conv2d):
            own[0], channels = own[0].permute(2, 3, 1, 0), layer.out_channels
        elif isinstance(layer, nn.Linear):  # Flax flattens with the channels last.
            own[0], channels = own[0].unflatten(1, (channels, -1)).permute(2, 1, 0), 1
        elif isinstance(layer, nn.LSTM):
            gates = zip(*(x.chunk(4) for x in own), strict=True)
            own = [x.t() for gate in gates for x in gate]
        yield from own


class _Weight:
    """It is put into Flax's order only when it is read, after the timed rounds."""

    def __init__(self, views: Callable[[], list[Tensor]], n: int, params: Any) -> None:
        self._views, self._n, self._params = views, n, params

    def block_until_ready(self) -> None:
        if not self._n:
            jax.block_until_ready(self._params)

    def __array__(self, dtype: Any = None, copy: object = None) -> np.ndarray:
        return np.asarray(self._views()[self._n].numpy(), dtype)


def fed_avg(job: Any) -> Round:
    kind = getattr(job, "model", job.name)

    def loss(net: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        logits, labels = net(batch["x"]), batch["y"]
        if kind == "gpt":
            logits, labels = logits[:, :-1], batch["x"][:, 1:]
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def weights(state: Any, params: Any) -> list[_Weight]:
        views = functools.cache(lambda: list(_as_in_flax(model.to_module(state))))
        return [_Weight(views, n, params) for n in range(len(job.weight_shapes))]

    net = _MODULES[kind](job)
    for view, array in zip(_as_in_flax(net), job.weights(), strict=True):
        view.copy_(torch.from_numpy(array).view(view.shape))
    tff_xla.set_sync_local_xla_execution_context()
    clients = tff_xla.Population(
        {
            i: {"x": np.moveaxis(x, 3, 1).copy() if x.ndim == 4 else x, "y": y}
            for i, (x, y) in enumerate(job.each_client())
        }
    )
    model = learning.from_torch(net, loss, clients)
    return field_models.rounds(job, model, clients, weights)
