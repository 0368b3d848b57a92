"""Fine-tunes GPT-2 with federated LoRA. A file is a client, and a line an example.

It needs the extras `learning` and `language`, and downloads 350 MB at its first run.
"""

import argparse
import math
import pathlib

import jax
import optax

import gpt2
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
    network, weights, encode = gpt2.load(args.model)
    tokens = data.pad([encode(f"<|endoftext|>{x}") for x in lines], args.length + 1)
    train, test = data.train_test_split(learning.population(tokens, owners))

    def loss(adapter: dict, batch: data.Masked, frozen: dict) -> data.Masked:
        logits = network.logits(frozen, adapter, batch.values[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits, batch.values[:, 1:]
        )
        return data.Masked(losses, batch.mask[:, 1:])

    model = learning.Model(loss, network.adapter(weights), tokens, frozen=weights)
    process = learning.fed_avg(model, optax.adam(2e-3), batch_size=4, steps=2)
    evaluation = learning.Evaluation(model, batch_size=8)
    print(f"Perplexity before: {math.exp(evaluation(model, test)['loss']):.1f}")
    state, _ = learning.train(
        process, train, rounds=args.rounds, cohort_size=min(4, len(train))
    )
    print(f"Perplexity after: {math.exp(evaluation(state, test)['loss']):.1f}")
    network.save(jax.device_get(state.params), args.out)


if __name__ == "__main__":
    main()
