"""Fine-tunes a causal language model with federated LoRA, and saves the adapter.

A file is a client, and a line an example. It needs the extra `torch`, and the
packages `transformers` and `peft`. The default model is a download of 350 MB.
"""

import argparse
import math
import pathlib

import optax
import peft
import torch
import transformers

import tff_xla
from tff_xla import data, learning


def read(paths: list[pathlib.Path]) -> tuple[list[str], list[str]]:
    """Returns the lines that are not empty, and the file of each."""
    files = [f for p in paths for f in (sorted(p.glob("*.txt")) if p.is_dir() else [p])]
    pairs = [
        (line.strip(), str(file))
        for file in files
        for line in file.read_text("utf-8-sig").splitlines()
        if line.strip()
    ]
    return [line for line, _ in pairs], [file for _, file in pairs]


def loss(net: torch.nn.Module, batch: tuple[torch.Tensor, ...]) -> data.Masked:
    """The padding comes last, where a causal model's real tokens do not see it."""
    ids, mask = batch
    logits = net(input_ids=ids[:, :-1], use_cache=False).logits.float()
    log_p = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])
    return data.Masked(-log_p[..., 0], mask[:, 1:])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "text",
        nargs="+",
        type=pathlib.Path,
        help="UTF-8 files, or folders of .txt files",
    )
    add("--model", default="distilbert/distilgpt2", help="a name or a folder")
    add("--out", default="adapter", type=pathlib.Path, help="the adapter's folder")
    add("--rounds", default=20, type=int)
    add("--length", default=32, type=int, help="longer lines are cut to so many tokens")
    args = parser.parse_args(argv)
    lines, owners = read(args.text)
    if not any(owners.count(owner) > 2 for owner in set(owners)):
        parser.error("there is too little text: a file needs at least three lines")

    tff_xla.set_sync_local_xla_execution_context()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer([line + (tokenizer.eos_token or "") for line in lines]).input_ids
    # A plain tuple has one length, so the model is exported for no other.
    tokens = tuple(data.pad(ids, args.length + 1))
    train, test = data.train_test_split(learning.population(tokens, owners))

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    # A pretrained model comes in evaluation mode, in which its dropout is off.
    model = learning.from_torch(peft.get_peft_model(base, lora).train(), loss, train)
    process = learning.fed_avg(model, optax.adam(2e-3), batch_size=4, steps=2)
    evaluation = learning.Evaluation(model, batch_size=8)
    print(f"Perplexity before: {math.exp(evaluation(model, test)['loss']):.1f}")
    state, _ = learning.train(
        process, train, rounds=args.rounds, cohort_size=min(4, len(train))
    )
    print(f"Perplexity after: {math.exp(evaluation(state, test)['loss']):.1f}")
    model.to_module(state).save_pretrained(args.out)


if __name__ == "__main__":
    main()
