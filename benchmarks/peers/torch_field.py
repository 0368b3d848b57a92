"""The jobs' models in PyTorch, on the same weights."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import field_workloads as field
from benchmarks.field_workloads import Job
from benchmarks.peers.torch_models import Weights, stack


def statistics(job: Job) -> Weights:
    """Returns the first running mean and variance of each batch norm."""
    return [
        torch.full(shape, first)
        for name, shape in zip(job.weight_names, job.weight_shapes, strict=True)
        if name.startswith("BatchNorm") and name.endswith("scale")
        for first in (0.0, 1.0)
    ]


def loss(job: Job, running: Weights, weights: Weights, x: Tensor, y: Tensor) -> Tensor:
    """Batch norms update the `running` statistics in place."""
    if job.model == "gpt":
        logits, y = _gpt(iter(weights), x).flatten(0, 1), x[:, 1:].flatten()
    elif job.model in field.RESNETS:
        logits = _resnet(job, iter(weights), iter(running), x)
    elif job.model == "recommender":
        logits = stack(weights[1:], F.embedding_bag(x, weights[0], sparse=True))
    else:
        logits = stack(weights, x, pool_each=job.model == "lenet")
    return F.cross_entropy(logits, y)


def _dense(weights: Iterator[Tensor], x: Tensor) -> Tensor:
    return F.linear(x, next(weights).T, next(weights))


def _resnet(
    job: Job, weights: Iterator[Tensor], running: Iterator[Tensor], x: Tensor
) -> Tensor:
    def convolve(x: Tensor, stride: int) -> Tensor:
        kernel, scale, bias = next(weights), next(weights), next(weights)
        x = F.conv2d(x, kernel.permute(3, 2, 0, 1), None, stride, len(kernel) // 2)
        if job.model == "resnet18":
            return F.group_norm(x, 2, scale, bias, eps=1e-6)
        mean, variance = next(running), next(running)
        return F.batch_norm(x, mean, variance, scale, bias, True, momentum=0.01)

    x = convolve(x.permute(0, 3, 1, 2), 1).relu_()
    for width in field.RESNETS[job.model]:
        stride = 1 if width == x.shape[1] else 2
        y = convolve(convolve(x, stride).relu_(), 1)
        x = y.add_(x if stride == 1 else convolve(x, 2)).relu_()
    return _dense(weights, x.mean((2, 3)))


def _gpt(weights: Iterator[Tensor], text: Tensor) -> Tensor:
    """Returns the logits of each word after the first."""

    def norm(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], next(weights), next(weights), eps=1e-6)

    dense, words = functools.partial(_dense, weights), next(weights)
    x = F.embedding(text, words) + next(weights)
    for _ in range(field.GPT_BLOCKS):
        y = norm(x)
        q, k, v = (
            dense(y).unflatten(2, (field.GPT_HEADS, -1)).transpose(1, 2) for _ in "qkv"
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(mixed.transpose(1, 2).flatten(2))
        x = x + dense(F.gelu(dense(norm(x)), approximate="tanh"))
    return F.linear(norm(x[:, :-1]), words)
