"""The lines of a module. Each computes a new `h`, whose first axis is the batch.

`<<...>>` is made once, in `__init__`. `{c}` is the size of `h`'s second axis, `{d}`
that of its last, and `{rank}` the number of axes after the second. The other fields are
drawn from `FIELDS`. A line that PyTorch refuses for the shape at hand is left out.

Norms have a large `eps`, so that they do not magnify rounding on tiny batches.
"""


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


_ACTIVATIONS = """
    ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid Softplus
    Softsign Hardswish Hardsigmoid Hardtanh LogSigmoid Softshrink
"""
FIELDS = {
    "n": [4, 2, 3, 6, 16],
    "k": [3, 2, 1],
    "s": [1, 2],
    "p": [1, 0],
    "b": [True, False],
    "b2": [False, True],
    "axis": [1, -1, 2, -2],
    "border": ["zeros", "reflect", "replicate", "circular"],
    "pad": ["constant", "reflect", "replicate", "circular"],
    "scale": [2, 0.5, 1.5, 0.7],
    "smooth": ["bilinear", "bicubic"],
    "rough": ["nearest", "nearest-exact", "area"],
    "rnn": ["LSTM", "GRU", "RNN"],
    "act": _ACTIVATIONS.split(),
    "reduce": ["sum", "mean", "amax", "amin", "logsumexp"],
}

STARTS = [
    ((2, 6, 5), "<<nn.Conv2d(2, {n}, {k}, padding={p})>>(h)"),
    ((3, 4, 4), "<<nn.Conv2d(3, {n}, 3, padding=1)>>(h).relu()"),
    ((5,), "<<nn.Linear(5, {n})>>(h)"),
    ((2, 9), "<<nn.Conv1d(2, {n}, {k}, {s})>>(h)"),
    ((5, 3), "<<nn.Linear(3, 4)>>(h)"),
    ((5,), "<<nn.Embedding(6, 4, padding_idx={p})>>(h)"),
    ((5,), "<<nn.Embedding(6, 4)>>((h * 7 - 3) % 6) * (h > 0).unsqueeze(-1)"),
    ((4,), "<<nn.EmbeddingBag(6, 4)>>(h)"),
    ((1, 3, 4, 4), "<<nn.Conv3d(1, 2, {k}, padding=1)>>(h)"),
]

WEIGHTED = _lines("""
    <<nn.Linear({d}, {n}, bias={b})>>(h)
    h + <<nn.Linear({d}, {d})>>(h).tanh()
    <<nn.utils.parametrizations.weight_norm(nn.Linear({d}, {n}))>>(h)
    <<nn.LayerNorm({d}, 0.1, {b})>>(h)
    <<nn.RMSNorm({d}, 0.1)>>(h)
    <<nn.GroupNorm({s}, {c}, 0.1)>>(h)
    <<nn.BatchNorm1d({c}, 0.1).eval()>>(h)
    <<nn.Bilinear({d}, {d}, {n})>>(h, h.tanh())
    h * <<nn.Parameter(torch.randn({d}))>>
    torch.einsum("...i,ij->...j", h, <<nn.Parameter(torch.randn({d}, {n}) / {d})>>)
    torch.cat([<<nn.Parameter(torch.randn(1, 1, {d}))>>.expand(len(h), -1, -1), h], 1)
""")

POINTWISE = _lines("""
    <<nn.{act}()>>(h)
    <<nn.{act}()>>(h.relu())
    <<nn.ReLU(inplace=True)>>(h + 0.1)
    (h * 1).add_(h.sin(), alpha=0.5).mul_(0.7)
    h.relu().clamp(0, 0.5)
    h.relu().abs() + h.abs()
    torch.maximum(h.relu(), (-h.flip(-1)).relu())
    torch.where(h > 0.1, h, 0.2 * h)
    h.masked_fill(h < -0.2, 0.3)
    (h.square() + 1).pow(-0.7)
    h - 0.5 * h.detach()
    h.softmax({axis})
    h.log_softmax({axis})
    F.normalize(h.relu(), dim={axis}, eps=0.1)
    F.glu(h, {axis})
    h - 0.3 * h.{reduce}({axis}, keepdim=True)
    h - h.relu().max({axis}, keepdim=True).values
    h / (1 + h.std({axis}, correction=0, keepdim=True))
    h / (1 + h.relu().norm(dim={axis}, keepdim=True))
""")

MOVES = _lines("""
    h.transpose(1, -1)
    h.movedim(1, -1).contiguous()
    h.flatten(2).transpose(1, 2)
    h.view(len(h), 2, -1)
    h.reshape(-1, {d}).tanh().view(h.shape)
    h.unsqueeze({axis})
    h.{reduce}({axis})
    torch.cat([h, h.relu()], {axis})
    torch.stack(h.chunk(2, {axis}), 1).sum(1)
    h[:, {p}::{s}]
    h[..., :-1]
    h[:, -1]
    h[:, [0, -1, 0]]
    h.flip({axis})
    h.roll({k}, {axis})
    h.repeat_interleave(2, {axis})
    h.cumsum({axis}) / 2
    h.sort(dim={axis}, descending={b}, stable=True)[0]
    h.gather({axis}, h.argmax({axis}, keepdim=True))
    h.scatter({axis}, h.argmin({axis}, keepdim=True), 0.5)
    h.slice_scatter(h[:, :1].tanh(), 1, 0, 1)
    F.pad(h, ({p}, 1), "{pad}")
    h.unfold(-1, 2, {s}).mean(-1)
""")

ACROSS_THE_BATCH = _lines("""
    h - 0.5 * h.{reduce}(0)
    h - 0.5 * h.max(0).values
    h - 0.5 * h.median(0).values
    h / (1 + h.var(0, correction=0))
    h / (1 + h.norm())
    h * h.softmax(0)
    h + 0.3 * h.flip(0)
    h + 0.3 * h.roll(1, 0)
    h + 0.3 * h[-1]
    h + 0.3 * h[: (len(h) + 1) // 2].mean(0)
    h + 0.3 * h[::2].sum(0)
    h + 0.2 * h.cumsum(0)
    h + 0.3 * h.sort(dim=0, stable=True)[0]
    torch.cat([h[1:], h[:1] * 2])
    torch.cat([h, h.tanh()]).chunk(2)[1]
    h.repeat(2, *[1] * (h.ndim - 1))[1 : len(h) + 1]
    h.repeat_interleave(2, 0)[: len(h)]
    h[torch.arange(len(h)) // 2]
    h.index_add(0, torch.arange(len(h)) % 2, h.tanh())
    h / h.shape[0] ** 0.5
    h * 2 if h.size(0) == 1 else h
    h - h.mean(0) if len(h) > 2 else h
    (h.flatten(1) @ h.flatten(1).T / 9).softmax(1).tril().mm(h.flatten(1)).view_as(h)
""")

_WINDOWS = _lines("""
    <<nn.Conv{rank}d({c}, {n}, {k}, {s}, {p}, bias={b}, padding_mode="{border}")>>(h)
    <<nn.Conv{rank}d({c}, {c}, {k}, padding="same", dilation={s}, groups={c})>>(h) + h
    <<nn.ConvTranspose{rank}d({c}, {n}, {k}, {s}, {p})>>(h)
    <<nn.BatchNorm{rank}d({c}, 0.1, affine={b})>>(h)
    <<nn.BatchNorm{rank}d({c}, 0.1, 0.3)>>(h).relu()
    <<nn.InstanceNorm{rank}d({c}, 0.1, affine={b}, track_running_stats={b2})>>(h)
    F.max_pool{rank}d(h.relu(), {k}, {s}, {p}, ceil_mode={b2})
    F.avg_pool{rank}d(h, {k}, {s}, {p}, {b2}, {b})
    F.adaptive_avg_pool{rank}d(h, {k})
    F.adaptive_max_pool{rank}d(h, {k})
    h * <<nn.Conv{rank}d({c}, {c}, 1)>>(F.adaptive_avg_pool{rank}d(h, 1)).sigmoid()
    F.interpolate(h, scale_factor={scale}, mode="{rough}")
    F.local_response_norm(h, {k})
""")
_IMAGES = _lines("""
    F.interpolate(h, scale_factor={scale}, mode="{smooth}", align_corners={b2})
    F.interpolate(h, ({k}, {n}), mode="{smooth}", antialias={b})
    F.pixel_shuffle(h, 2)
    F.pixel_unshuffle(h, 2)
    F.channel_shuffle(h, 2)
    F.unfold(h, 2, 1, {p}, {s})
    F.fold(F.unfold(h, 2), h.shape[2:], 2) / 2
    F.scaled_dot_product_attention(h, h.tanh(), h, is_causal={b})
    <<nn.LayerNorm({c}, 0.1)>>(h.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
""")
_SEQUENCES = _lines("""
    <<nn.{rnn}({d}, 4, {s}, {b}, batch_first=True, bidirectional={b2})>>(h)[0]
    <<nn.GRU({d}, 4)>>(h.transpose(0, 1))[1][-1]
    <<nn.{rnn}({d}, 4)>>(h)[0]
    <<nn.MultiheadAttention({d}, {s}, batch_first={b})>>(h, h, h, need_weights={b2})[0]
    <<nn.TransformerEncoderLayer({d}, {s}, 8, 0.0, "gelu", 0.1, True, {b})>>(h)
    F.scaled_dot_product_attention(h, h, h, h[..., :1].mT > -0.2)
    (h @ h.mT).masked_fill(torch.ones({c}, {c}).triu(1) > 0, -torch.inf).softmax(-1) @ h
""")
BY_RANK = {3: [_WINDOWS, _SEQUENCES], 4: [_WINDOWS, _WINDOWS, _IMAGES], 5: [_WINDOWS]}

FLATTENINGS = _lines("""
    h.flatten(1)
    h.contiguous().view(len(h), -1)
    h.reshape(h.size(0), -1)
    h.reshape(h.shape[0], {c}, -1).mean(-1)
""")

# Of the scores `h`, with four for each example, and the labels `y`.
LOSSES = _lines("""
    F.cross_entropy(h, y)
    F.cross_entropy(h, y, reduction="none")
    F.cross_entropy(h, y, torch.tensor([1.0, 2.0, 0.5, 1.0]), label_smoothing=0.1)
    F.cross_entropy(h, y, ignore_index=2, reduction="sum") / len(y)
    F.nll_loss(h.log_softmax(1), y)
    -h.log_softmax(1)[torch.arange(len(y)), y].mean()
    F.mse_loss(h, F.one_hot(y, 4).float())
    F.mse_loss(h[:, :1].squeeze(), y.float().squeeze()) / 4
    F.l1_loss(h.relu(), F.one_hot(y, 4).float())
    F.smooth_l1_loss(h[:, 0], y / 2)
    F.huber_loss(h[:, 0], y.float(), delta=0.5)
    F.binary_cross_entropy(h.sigmoid(), F.one_hot(y, 4).float())
    F.binary_cross_entropy_with_logits(h[:, 1], (y % 2).float())
    F.kl_div(h.log_softmax(1), F.one_hot(y, 4).float(), reduction="batchmean")
    F.multi_margin_loss(h, y)
    F.cosine_embedding_loss(h + 2, h.flip(1) + 1, y % 2 * 2 - 1)
    F.cross_entropy(h @ h.T, torch.arange(len(h)))
    (torch.cdist(h, h) * (y[:, None] == y) + (h @ h.T) * torch.eye(len(h))).mean()
    F.cross_entropy(h, y) + 0.1 * sum(p.norm() for p in net.parameters())
""")

TWEAKS = ["", "", "", "net.m0.requires_grad_(False)", "net.eval()"]
