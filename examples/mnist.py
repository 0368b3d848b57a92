"""The MNIST 2NN of McMahan et al. (2017), table 1: 100 clients, 10 a round, batches of
10, one epoch. The paper reaches 97% in 87 rounds when IID, and in 664 when not.
"""

import argparse
import gzip
import pathlib
import re
from collections.abc import Sequence

import jax
import numpy as np
import optax
from flax import linen as nn

import tff_xla
from tff_xla import learning

Examples = tuple[np.ndarray, np.ndarray]


def read_idx(folder: pathlib.Path, part: str, kind: str) -> np.ndarray:
    name = re.compile(rf"{part}-{kind}[-.]idx\d-ubyte(\.gz)?")
    found = [p for p in folder.iterdir() if name.fullmatch(p.name) and p.is_file()]
    if not found:
        raise SystemExit(f"{folder} has no IDX file of the {part} {kind}.")
    data = found[0].read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read(path: pathlib.Path) -> list[Examples]:
    """Returns the training and the test examples."""
    if not path.exists():
        raise SystemExit(f"{path} does not exist.")
    if path.suffix == ".npz":
        with np.load(path) as file:
            parts = [(file[f"x_{p}"], file[f"y_{p}"]) for p in ("train", "test")]
    else:
        folder = path if path.is_dir() else path.parent
        parts = [
            (read_idx(folder, p, "images"), read_idx(folder, p, "labels"))
            for p in ("train", "t10k")
        ]
    return [(x.reshape(len(x), -1) / np.float32(255), y.astype(int)) for x, y in parts]


def loss(net: nn.Module, batch: Examples) -> tuple[jax.Array, dict[str, jax.Array]]:
    logits, y = net(batch[0]), batch[1]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return losses, {"accuracy": logits.argmax(-1) == y}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path",
        type=pathlib.Path,
        help="Keras's mnist.npz, or the four IDX files' folder",
    )
    parser.add_argument("--non-iid", action="store_true", help="two label shards each")
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    tff_xla.set_sync_local_xla_execution_context()

    (x, y), held_out = read(args.path)
    if args.non_iid:
        split = learning.split_shards(y, 100, seed=args.seed)
    else:
        split = learning.split_iid(len(y), 100, seed=args.seed)
    test = learning.population(held_out, learning.split_iid(len(held_out[1]), 10))
    net = nn.Sequential([nn.Dense(200), nn.relu, nn.Dense(200), nn.relu, nn.Dense(10)])
    variables = net.init(jax.random.key(args.seed), x[:1])
    model = learning.from_linen(net, variables, loss, (x, y))
    evaluation = learning.Evaluation(model, batch_size=250)
    _, history = learning.train(
        learning.fed_avg(model, optax.sgd(args.learning_rate), batch_size=10),
        learning.population((x, y), split),
        rounds=args.rounds,
        cohort_size=10,
        seed=args.seed,
        evaluate=lambda state: evaluation(state, test),
        evaluate_every=1,
    )
    accuracy = history.to_pandas()["eval_accuracy"]
    reached = accuracy.index[accuracy >= 0.97]
    when = f"in round {reached[0]}" if len(reached) else "in no round"
    print(f"Test accuracy: 97% {when}, and {accuracy.max():.2%} at best.")


if __name__ == "__main__":
    main()
