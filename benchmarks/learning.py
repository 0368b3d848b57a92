"""Measures `tff_xla.learning`: its overhead, each feature's cost, and LoRA's memory."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tff_xla
from benchmarks import compiled, tenfold
from benchmarks.models import example_losses
from benchmarks.workloads import LEARNING_RATE, WORKLOADS, Workload
from tff_xla import learning

BARE, SAME_WORK = "the bare round", "`fed_avg` on the same batches"
LAYERS, WIDTH, RANK = 30, 4096, 8  # 1.007 GB in bfloat16.
NODES = 200  # Of D-PSGD, which is compared with FedAvg on the same clients.
# The jobs of `features`, each with the widths of its input and its hidden layers.
MODELS = {
    "small": (tenfold.Size(clients=1000, rounds=50, examples=20), [32]),
    "larger": (tenfold.Size(clients=200, rounds=10, examples=100), [784, 200, 200]),
    "deep": (tenfold.Size(clients=500, rounds=10, examples=50), [64] * 9),
}


def own_fed_avg(model: learning.Model, optimizer: Any, **options: Any) -> Any:
    return learning.algorithm(model, lambda client: client.train(optimizer), **options)


def round_of(
    build: Callable[..., Any], workload: Workload, batched: bool
) -> Callable[[Any, Any], Any]:
    """Returns a round that keeps its own state, and returns the weights."""
    clients = workload.clients()
    model = learning.Model(
        lambda w, batch: example_losses(w, *batch), workload.weights(), clients[0]
    )
    process = build(
        model,
        optax.sgd(LEARNING_RATE),
        batch_size=None if batched else workload.batch,
        shuffle=not batched,
    )
    population = tff_xla.Population(
        workload.batches(c) if batched else zip(*c, strict=True) for c in clients
    )
    state = process.initialize()

    def step(_: Any, ids: Any) -> Any:
        nonlocal state
        state, _ = process.next(state, population[ids])
        return state.params

    return step


def overhead(args: argparse.Namespace) -> None:
    """The systems take turns on each cohort."""
    tff_xla.set_sync_local_xla_execution_context()
    workload = WORKLOADS[args.workload]
    steps = {
        BARE: compiled.from_population(workload),
        SAME_WORK: round_of(learning.fed_avg, workload, batched=True),
        "`fed_avg`, shuffling and batching examples": round_of(
            learning.fed_avg, workload, batched=False
        ),
        "the same through `algorithm`": round_of(own_fed_avg, workload, batched=False),
    }
    weights = dict.fromkeys(steps, workload.weights())
    seconds = {name: np.zeros(args.rounds + 1) for name in steps}
    for number in range(args.rounds + 1):
        ids = workload.cohort_ids(number)
        for name in np.roll(list(steps), number):
            start = time.perf_counter()
            weights[name] = jax.block_until_ready(steps[name](weights[name], ids))
            seconds[name][number] = time.perf_counter() - start
    got, want, first = (
        np.concatenate([np.ravel(w) for w in model])
        for model in (weights[SAME_WORK], weights[BARE], workload.weights())
    )
    if not np.linalg.norm(got - want) < 1e-2 * np.linalg.norm(want - first):
        raise SystemExit("The weights of `fed_avg` and of the bare round disagree.")
    print("| System | First round | Later rounds | Ratio (quartiles) |")
    print("| --- | --- | --- | --- |")
    for name, own in seconds.items():
        low, ratio, high = np.percentile((own / seconds[BARE])[1:], [25, 50, 75])
        times = f"{own[0]:.2f} s | {np.median(own[1:]) * 1e3:.1f} ms"
        print(f"| {name} | {times} | {ratio:.2f} ({low:.2f} to {high:.2f}) |")


def _seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def features(args: argparse.Namespace) -> None:
    """Each feature takes turns with plain FedAvg on the same job."""
    tff_xla.set_sync_local_xla_execution_context()
    print("| Model | Feature | FedAvg's round | Ratio (range) |\n" + "| --- " * 4 + "|")
    for model in args.models:
        size, widths = MODELS[model]
        jobs = tenfold.jobs(size, widths, NODES)
        sampled, fixed = jobs.pop("fed_avg")(), jobs.pop("fixed_cohort")()
        for name in args.features or jobs:
            job, plain = jobs[name](), fixed if name == "d_psgd" else sampled
            pairs = [(_seconds(plain), _seconds(job)) for _ in range(args.pairs + 1)]
            base, own = np.transpose(pairs[1:])  # The first compiles.
            low, ratio, high = np.percentile(own / base, [0, 50, 100])
            round = f"{np.median(base) / size.rounds * 1e3:.2f} ms"
            ratios = f"{ratio:.2f} ({low:.2f} to {high:.2f})"
            print(f"| {model} | `{name}` | {round} | {ratios} |", flush=True)


def lora_loss(adapters: Any, batch: Any, frozen: Any) -> jax.Array:
    x, y = batch
    for (a, b), w in zip(adapters, frozen, strict=True):
        x = x + jnp.tanh(x.astype(w.dtype) @ w + x @ a @ b)
    return (x.mean(1) - y) ** 2


def lora_peak(cohort: int) -> str:
    """Returns a row of the table, after two rounds of one step for each client."""
    tff_xla.set_sync_local_xla_execution_context()
    rng = np.random.default_rng(0)
    layer = jnp.asarray(rng.normal(0, 1 / WIDTH, (WIDTH, WIDTH)), jnp.bfloat16)
    down = rng.normal(0, WIDTH**-0.5, (WIDTH, RANK))
    data = rng.normal(size=(4 * cohort, WIDTH)), rng.normal(size=4 * cohort)
    model = learning.Model(
        lora_loss,
        [(down, np.zeros((RANK, WIDTH)))] * LAYERS,
        data,
        frozen=[jnp.roll(layer, i, 0) for i in range(LAYERS)],
    )
    process = learning.fed_avg(model, optax.sgd(1.0), batch_size=4)
    clients = learning.population(data, np.arange(4 * cohort) // 4)
    _, history = learning.train(process, clients, rounds=2, progress=False)
    if not history[1]["loss"] < history[0]["loss"]:
        raise ValueError(f"The adapters did not learn: {history}")
    unit = 1 if sys.platform == "darwin" else 1024
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    stats = jax.devices()[0].memory_stats()
    device = f"{stats['peak_bytes_in_use'] / 1e9:.2f} GB" if stats else "the same"
    return f"| {cohort} | {jax.device_count()} | {host / 1e9:.2f} GB | {device} |"


def lora(args: argparse.Namespace) -> None:
    print("| Cohort | Devices | Peak of the process | Peak of a device |")
    print("| --- | --- | --- | --- |")
    for cohort in args.cohorts:  # A peak never falls, so each needs a new process.
        with futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            print(pool.submit(lora_peak, cohort).result(), flush=True)


def main() -> None:
    parts = {"overhead": overhead, "features": features, "lora": lora}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--workload", choices=["logreg", "mlp", "cnn"], default="mlp")
    parser.add_argument("--rounds", type=int, default=60, help="after the first")
    parser.add_argument("--cohorts", type=int, nargs="+", default=[2, 8, 16])
    parser.add_argument(
        "--models", choices=MODELS, nargs="+", default=["small", "larger"]
    )
    parser.add_argument("--features", nargs="+", help="by default all")
    parser.add_argument("--pairs", type=int, default=3, help="after the first")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
