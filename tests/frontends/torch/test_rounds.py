"""A round of each usual kind of model, on uneven clients, equals PyTorch's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import ways
from tests.frontends.torch.rounds import assert_same_round, classify, examples


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 8, 5, padding=2), nn.Conv2d(8, 16, 3)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.max_pool2d(F.relu(self.second(x)), 2)
        return self.head(x.view(len(x), -1))


class Residual(nn.Module):
    def __init__(self, shortcut, *layers):
        super().__init__()
        self.shortcut, self.body = shortcut, nn.Sequential(*layers)

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return y


def pooled(width, *layers):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)
    return nn.Sequential(*layers, *head)


def resnet(norm):
    def layer(*sizes):
        return nn.Sequential(nn.Conv2d(*sizes, bias=False), norm(sizes[1]))

    relu = nn.ReLU(inplace=True)
    block = Residual(
        layer(4, 8, 1, 2), layer(4, 8, 3, 2, 1), relu, layer(8, 8, 3, 1, 1)
    )
    return pooled(8, layer(3, 4, 7, 2, 3), relu, nn.MaxPool2d(3, 2, 1), block, relu)


class Excited(nn.Conv2d):
    def forward(self, x):
        return x * F.hardsigmoid(super().forward(x.mean((2, 3), keepdim=True)))


def mobilenet():
    depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
    wide = nn.Conv2d(4, 8, 1), nn.ReLU6(True), depthwise, nn.BatchNorm2d(8)
    narrow = nn.Hardswish(), Excited(8, 8, 1), nn.Conv2d(8, 4, 1)
    return pooled(4, nn.Conv2d(3, 4, 3, 2), Residual(nn.Identity(), *wide, *narrow))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Sequential(nn.Conv2d(1, 4, 3, padding="same"), nn.LeakyReLU())
        self.down = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.InstanceNorm2d(6)
        )
        self.up, self.head = nn.ConvTranspose2d(6, 4, 2, 2), nn.Conv2d(14, 4, 1)

    def forward(self, x):
        low = self.down(top := self.top(x)).relu()
        resized = F.interpolate(low, scale_factor=2, mode="bilinear")
        return self.head(torch.cat([top, self.up(low), resized], 1)).movedim(1, -1)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 3, padding_idx=0), nn.Linear(8, 4)
        self.layers = kind(3, 8, 2, batch_first=True)

    def forward(self, text):
        return self.head(self.layers(self.embed(text))[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.embed, self.layers = nn.Embedding(9, 8), nn.TransformerEncoder(layer, 1)

    def forward(self, text):
        later = torch.ones(6, 6, dtype=torch.bool).triu(1)
        padding = (text == 0) & (torch.arange(6) > 0)
        return self.layers(self.embed(text), later, padding)


def signals():
    first = nn.Conv1d(2, 4, 3, dilation=2), nn.BatchNorm1d(4), nn.ELU(), nn.AvgPool1d(2)
    second = nn.Conv1d(4, 4, 2), nn.MaxPool1d(2), nn.AdaptiveMaxPool1d(1)
    return nn.Sequential(*first, *second, nn.Flatten())


def transformer(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    return kind(kind.config_class(num_hidden_layers=1, **sizes, **settings))


STEADY = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_labels": 4}
LLAMA = {"num_key_value_heads": 1, "tie_word_embeddings": True, "use_cache": False}
TEXT, TAGGED = examples(6, tokens=9), examples(6, tokens=9, labels=[6])
IMAGES = examples(3, 16, 16)
MODELS = {
    "cnn": (Cnn, examples(1, 12, 12)),
    "resnet_batch_norm": (lambda: resnet(nn.BatchNorm2d), IMAGES),
    "resnet_group_norm": (lambda: resnet(functools.partial(nn.GroupNorm, 2)), IMAGES),
    "mobilenet": (mobilenet, IMAGES),
    "unet": (UNet, examples(1, 8, 8, labels=[8, 8])),
    "signals": (signals, examples(2, 16)),
    "lstm": (lambda: Recurrent(nn.LSTM), TEXT),
    "gru": (lambda: Recurrent(nn.GRU), TEXT),
    "encoder": (Encoder, TAGGED),
    "llama": (lambda: transformer("LlamaForCausalLM", vocab_size=9, **LLAMA), TAGGED),
    "bert": (
        lambda: transformer("BertForSequenceClassification", vocab_size=9, **STEADY),
        TEXT,
    ),
    "vit": (
        lambda: transformer(
            "ViTForImageClassification", image_size=16, patch_size=8, **STEADY
        ),
        IMAGES,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_round_is_pytorchs(name):
    make, clients = MODELS[name]
    torch.manual_seed(0)
    with ways.compiled(1):
        assert_same_round(make(), classify, clients)
