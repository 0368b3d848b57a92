"""The layers' options that PyTorch's own samples do not reach."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from tests.frontends.torch.compare import assert_same


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("permuted", [False, True])
def test_convolutions_pools_and_norms(permuted):
    def fn(x, w, b):
        return (
            F.conv2d(x, w, b, (2, 1), 1, groups=2),
            F.conv_transpose2d(x, w, None, 2, 1, (1, 0), groups=2, dilation=(1, 2)),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, 1, 1, 2, return_indices=True),
            F.max_pool1d(x[0], 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (2, 3), 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (1, 3)),
            F.adaptive_max_pool2d(x, (2, 3), return_indices=True),
            F.adaptive_max_pool1d(x[0], 1),
            F.group_norm(x + 100, 2, b, b),
            F.instance_norm(x, weight=b),
            F.batch_norm(x, None, None, b, b, training=True),
            F.layer_norm(x, (6, 7)),
        )

    args = draw((3, 6, 6, 7), (6, 3, 3, 2), 6)
    assert_same(fn, *args, varying=[0], permuted=permuted, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_are_kept_whole():
    torch.manual_seed(0)
    layers = nn.ModuleList(
        [
            nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, batch_first=True),
            nn.GRU(3, 4, 2, bidirectional=True),
            nn.RNN(3, 4, nonlinearity="relu", bias=False),
            nn.RNN(3, 4),
        ]
    )

    def fn(x, *weights):
        given = iter(weights)
        return [
            functional_call(f, {k: next(given) for k, _ in f.named_parameters()}, x)
            for f in layers
        ]

    ops = assert_same(fn, *draw((5, 2, 3)), *layers.parameters(), varying=[0])
    assert "sigmoid.default" not in ops


def test_attention_embeddings_and_cross_entropy():
    attend = F.scaled_dot_product_attention

    def fn(q, k, scores, table, ids):
        mask = (scores > 0) & (torch.arange(3) > 0)[:, None]  # A query sees nothing.
        options = {"weight": table[:, 0].detach().abs(), "label_smoothing": 0.1}
        logits = F.embedding(ids, table, padding_idx=1) @ table.T
        return (
            attend(q, k, k, is_causal=True, enable_gqa=True, scale=0.3),
            attend(q, q, q, mask),
            attend(q, q, q, scores.masked_fill(~mask, -torch.inf)),
            F.embedding(ids, table, scale_grad_by_freq=True),
            F.cross_entropy(logits.mT, ids, ignore_index=2, **options),
            F.cross_entropy(logits.mT, logits.mT.softmax(1), **options),
            F.cross_entropy(logits[0, 0], ids[0, 0]),
            F.nll_loss(logits[0], ids[0], reduction="none"),
        )

    ids = torch.tensor([[0, 1, 4], [2, 4, 3]])
    assert_same(fn, *draw((2, 4, 3, 5), (2, 2, 6, 5), (3, 3), (5, 2)), ids)
