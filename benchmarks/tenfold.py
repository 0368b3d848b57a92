"""Times each feature of `learning` at ten times the clients, rounds and examples.

Each figure is the time of the larger job over that of the usual one, both compiled
already. Give names of features to time only those.
"""

import importlib
import itertools
import pathlib
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import tff_xla
from tff_xla import learning

MOST_MEMORY = 6 * 2**30
FEATURES, CLASSES = 32, 8


class Size(NamedTuple):
    clients: int = 1000  # A tenth of them take part in a round.
    rounds: int = 50
    examples: int = 20  # Of each client.


def _loss(w: Any, batch: Any) -> Any:
    x, labels = batch
    for layer in w["hidden"]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    logits = x @ w["kernel"] + w["bias"]
    said, truth = logits.argmax(-1) == 0, labels == 0
    metrics = {
        "accuracy": logits.argmax(-1) == labels,
        "f1": 2 * (said & truth).sum() / (said.sum() + truth.sum()),
    }
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels), metrics


def _example(name: str) -> Callable[..., learning.Process]:
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples/algorithms"))
    return getattr(importlib.import_module(name), name)


def jobs(
    size: Size, widths: Sequence[int] = (FEATURES,), nodes: int | None = None
) -> dict[str, Callable[[], Callable[[], object]]]:
    """Returns for each feature a function that prepares its job.

    All jobs visit as many clients, unless `nodes` gives those of `fixed_cohort` and
    `d_psgd`. `widths` are those of the input and hidden layers.
    """
    rng, rows, cohort = (
        np.random.default_rng(0),
        size.clients * size.examples,
        size.clients // 10,
    )
    data = rng.random((rows, widths[0]), np.float32), rng.integers(CLASSES, size=rows)
    clients = learning.population(data, learning.split_iid(rows, size.clients))
    *hidden, last = (
        {"kernel": rng.normal(0, 1 / m, (m, n)), "bias": np.zeros(n)}
        for m, n in itertools.pairwise([*widths, CLASSES])
    )
    start = last | {"hidden": hidden}
    model, sgd = learning.Model(_loss, start, clients), optax.sgd(0.1)
    run: dict[str, Any] = {
        "rounds": size.rounds,
        "cohort_size": cohort,
        "progress": False,
    }

    def fed_avg(**options: Any) -> learning.Process:
        return learning.fed_avg(model, sgd, batch_size=10, **options)

    def trained(process: learning.Process, **options: Any) -> Callable[[], object]:
        return lambda: learning.train(process, clients, **run | options)[0].params

    def writing(
        name: str, process: learning.Process, calls: int = 1
    ) -> Callable[[], None]:
        def job() -> None:
            with tempfile.TemporaryDirectory() as folder:
                for _ in range(calls):
                    trained(process, **{name: folder})()

        return job

    def evaluated(method: str) -> Callable[[], object]:
        measure = getattr(learning.Evaluation(model), method)
        return lambda: [measure(model, clients) for _ in range(size.rounds // 10)]

    def swept() -> Callable[[], object]:
        process = learning.fed_avg(
            model, lambda rate: optax.sgd(rate), batch_size=10, values={"rate": 0.1}
        )
        half = run | {"rounds": size.rounds // 2}
        return lambda: learning.sweep(process, clients, {"rate": [0.1, 0.2]}, **half)

    def aggregated(aggregator: learning.Aggregator) -> Callable[[], object]:
        return trained(fed_avg(aggregator=aggregator))

    def on_nodes(process: learning.Process) -> Callable[[], object]:
        own = tff_xla.Population({i: clients.client(i) for i in ring})
        options = run | {"cohort_size": None}
        return lambda: learning.train(process, own, **options)[0].params

    def narrower(client: learning.Client) -> learning.Report:
        def part(x: jax.Array) -> jax.Array:
            units = np.arange(x.shape[-1]) < client.values["share"] * x.shape[-1]
            return units.reshape(*[1] * (x.ndim - 1), -1)

        return client.train(sgd, mask=jax.tree.map(part, client.params))

    def sampler(_: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(size.clients, cohort, replace=False)

    count = nodes or cohort
    ring = {i: {(i - 1) % count: 1 / 3, (i + 1) % count: 1 / 3} for i in range(count)}
    shares = {"share": {i: 0.5 ** (i % 3) for i in clients.ids}}
    ftrl = learning.private_ftrl(1.0, 1.0, cohort, population_size=size.clients)
    private = learning.private_mean(1.0, 1.0, cohort)
    buffer = {"buffer_size": cohort, "concurrency": 4 * cohort, "batch_size": 10}
    return {
        "fed_avg": lambda: trained(fed_avg()),
        "server_optimizer": lambda: trained(fed_avg(server_optimizer=optax.adam(0.01))),
        "values": lambda: trained(
            fed_avg(epochs="epochs", values={"epochs": dict.fromkeys(clients.ids, 1)})
        ),
        "fed_prox": lambda: trained(
            learning.fed_prox(model, sgd, mu=0.1, batch_size=10)
        ),
        "fed_sgd": lambda: trained(learning.fed_sgd(model, sgd, batch_size=10)),
        "scaffold": lambda: trained(
            learning.scaffold(model, sgd, batch_size=10, population_size=size.clients)
        ),
        "fed_buff": lambda: trained(
            learning.fed_buff(model, sgd, population=clients, **buffer)
        ),
        "local": lambda: trained(fed_avg(local=lambda path: "bias" in path)),
        "mask": lambda: trained(
            learning.algorithm(model, narrower, batch_size=10, values=shares)
        ),
        "with_client_metrics": lambda: trained(fed_avg().with_client_metrics()),
        "fixed_cohort": lambda: on_nodes(fed_avg()),
        "d_psgd": lambda: on_nodes(_example("d_psgd")(model, ring, 0.1, batch_size=10)),
        "median": lambda: aggregated(learning.median()),
        "trimmed_mean": lambda: aggregated(learning.trimmed_mean(0.1)),
        "zero_non_finite": lambda: aggregated(learning.zero_non_finite()),
        "clip": lambda: aggregated(learning.clip(1.0)),
        "adaptive_clip": lambda: aggregated(learning.adaptive_clip(1.0)),
        "quantize": lambda: aggregated(learning.quantize(4)),
        "private_mean": lambda: trained(fed_avg(aggregator=private), delta=1e-5),
        "private_ftrl": lambda: trained(fed_avg(aggregator=ftrl), delta=1e-5),
        "sampler": lambda: trained(
            fed_avg(), cohort_size=None, sampler=sampler, dropout=0.1
        ),
        "callback": lambda: trained(fed_avg(), callback=lambda *_: None),
        "checkpoints": lambda: writing("checkpoints", fed_avg(), calls=2),
        "tensorboard": lambda: writing("tensorboard", fed_avg()),
        "sweep": swept,
        "Evaluation": lambda: evaluated("__call__"),
        "per_client": lambda: evaluated("per_client"),
        "per_example": lambda: evaluated("per_example"),
    }


def _seconds(job: Callable[[], object]) -> float:
    times = []
    for _ in range(3):  # The first compiles.
        start = time.perf_counter()
        jax.block_until_ready(job())
        times.append(time.perf_counter() - start)
    return min(times[1:])


def main(names: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    tff_xla.set_sync_local_xla_execution_context()
    usual = Size()
    larger = [usual._replace(**{k: 10 * x}) for k, x in usual._asdict().items()]
    tables = [jobs(size) for size in (usual, *larger)]
    print("| Feature | Seconds | Clients | Rounds | Examples |\n" + "| --- " * 5 + "|")
    for name in names or tables[0]:
        first, *rest = (_seconds(table[name]()) for table in tables)
        ratios = " | ".join(f"{seconds / first:.1f}" for seconds in rest)
        print(f"| `{name}` | {first:.3f} | {ratios} |", flush=True)
        jax.clear_caches()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\nPeak memory: {peak:.1f} GiB")


if __name__ == "__main__":
    main(sys.argv[1:])
