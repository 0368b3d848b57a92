"""Models of `transformers` and adapters of `peft`, and the examples that use them."""

import os
import pathlib
import re
import runpy

import numpy as np
import optax
import peft
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import tff_xla
from tff_xla import learning

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
real_weights = pytest.mark.skipif(
    not os.environ.get("TFF_XLA_PRETRAINED"),
    reason="It downloads 1 GB. Set TFF_XLA_PRETRAINED=1 to run it.",
)


@pytest.fixture(autouse=True)
def _seeded_in_a_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tff_xla, "set_sync_local_xla_execution_context", lambda: None)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def before_and_after(capsys):
    return map(
        float, re.findall(r"(?:before|after): ([\d.]+)", capsys.readouterr().out)
    )


def test_the_language_example_writes_an_adapter_for_a_bfloat16_llama(capsys):
    words = {word: i for i, word in enumerate(["end", *"abcdefg"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "end"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, eos_token="end"
    )
    config = transformers.LlamaConfig(
        vocab_size=8,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
    )
    tokenizer.save_pretrained("tiny")
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("tiny")
    for name in "ann", "bob":
        pathlib.Path(f"{name}.txt").write_text("a b c d\n" * 5)
    example("language_model")["main"]([".", "--model", "tiny", "--length", "6"])
    before, after = before_and_after(capsys)
    net = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="auto")
    ids = torch.tensor([[1, 2, 3, 4, 0]])
    assert net.dtype == torch.bfloat16 and after < before / 2
    assert net(ids, labels=ids).loss.exp().item() == pytest.approx(after, abs=0.1)


def test_the_image_example_writes_a_model_that_tells_dark_from_light(capsys):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("tiny")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 8}).save_pretrained(
        "tiny"
    )
    for i in range(32):
        folder = pathlib.Path("images", ["dark", "light"][i % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9 + i, 9), 200 * (i % 2) + i).save(folder / f"{i}.png")
    options = "--model", "tiny", "--clients", "2", "--learning-rate", "0.3"
    example("image_model")["main"](["images", *options])
    assert list(before_and_after(capsys))[1] == 100
    classify = transformers.pipeline("image-classification", "fine-tuned")
    for name in "dark/0", "light/1":
        assert classify(f"images/{name}.png")[0]["label"] == name.split("/")[0]


def logits_here(model, state, batch):
    evaluation = learning.Evaluation(model, batch_size=2)
    return np.stack(
        evaluation.per_example(state, tff_xla.Population([batch]))["logits"]
    )


def with_logits(net, batch):
    logits = net(**batch).logits.float()
    return logits.flatten(1)[:, 0], {"logits": logits}


def assert_close(name, got, want):
    error, size = np.abs(got - want.numpy()).max(), want.abs().max().item()
    print(f"{name}: the logits reach {size:.3g}, and differ by at most {error:.2g}.")
    assert error < 1e-4 * size


def sentences(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["Each client keeps its own data.", "The server takes a mean.", "So on."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


@real_weights
@pytest.mark.parametrize(
    "name, kind",
    [
        ("distilbert/distilgpt2", "CausalLM"),
        ("distilbert/distilbert-base-uncased", "MaskedLM"),
        ("microsoft/resnet-50", "ImageClassification"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
    ],
)
def test_real_weights_give_pytorchs_logits(name, kind):
    auto = getattr(transformers, f"AutoModelFor{kind}")
    net = auto.from_pretrained(name, dtype=torch.float32)
    images = {"pixel_values": torch.randn(3, 3, 224, 224)}
    batch = images if kind == "ImageClassification" else sentences(name)
    model = learning.from_torch(net, with_logits, batch)
    with torch.no_grad():
        assert_close(name, logits_here(model, model, batch), net(**batch).logits)


@real_weights
def test_a_lora_that_is_trained_here_gives_the_same_logits_in_peft():
    batch = sentences(name := "distilbert/distilgpt2")
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    net = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    model = learning.from_torch(net, with_logits, batch)
    process = learning.fed_avg(model, optax.adam(1e-3), batch_size=2)
    state, _ = learning.train(
        process, tff_xla.Population([batch]), rounds=2, progress=False
    )
    model.to_module(state).save_pretrained("adapter")
    with torch.no_grad():
        want = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(**batch).logits
        assert (want - net(**batch).logits).abs().max() > 1
    assert_close("LoRA", logits_here(model, state, batch), want)
