"""Times rounds of FedAvg on tff_xla beside hand-written JAX, in one process."""

import argparse
import time

import jax
import numpy as np

import tff_xla
from benchmarks import by_hand, compiled
from benchmarks.workloads import WORKLOADS, Workload

BASELINE = "hand-written JAX"
SYSTEMS = {
    BASELINE: by_hand.loop,
    "hand-written vmap": by_hand.vmap,
    "tff_xla, Population": compiled.from_population,
    "tff_xla, lists": compiled.from_lists,
}


def measure(workload: Workload, rounds: int) -> dict[str, np.ndarray]:
    """Returns each system's seconds for each round. They take turns on each cohort."""
    steps = {name: make(workload) for name, make in SYSTEMS.items()}
    seconds = {name: np.zeros(rounds + 1) for name in SYSTEMS}
    weights = dict.fromkeys(SYSTEMS, workload.weights())
    for number in range(rounds + 1):
        ids = workload.cohort_ids(number)
        for name in np.roll(list(SYSTEMS), number):
            start = time.perf_counter()
            weights[name] = jax.block_until_ready(steps[name](weights[name], ids))
            seconds[name][number] = time.perf_counter() - start
    for name in SYSTEMS:
        _require_agreement(name, weights[name], weights[BASELINE], workload.weights())
    return seconds


def _require_agreement(name: str, *models: list[np.ndarray]) -> None:
    """Compares with how far training has moved the weights, so that no step is lost."""
    got, want, start = (np.concatenate([np.ravel(w) for w in m]) for m in models)
    error = np.linalg.norm(got - want) / np.linalg.norm(want - start)
    if not error < (1e-2 if jax.default_backend() == "cpu" else 0.2):
        raise SystemExit(
            f"The weights of {name} are off by {error:.2%} of their change."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["logreg", "mlp"]
    )
    parser.add_argument("--rounds", type=int, default=30, help="after the first")
    parser.add_argument("--scale", type=float, default=1, help="of the cohort")
    parser.add_argument("--no-vmap", action="store_true")
    args = parser.parse_args()
    if args.no_vmap:
        del SYSTEMS["hand-written vmap"]
    tff_xla.set_sync_local_xla_execution_context()
    kind = jax.devices()[0].device_kind
    print(f"jax {jax.__version__}, {jax.device_count()} x {kind}\n")
    print("| Workload | System | First round | Later rounds | Ratio (quartiles) |")
    print("| --- | --- | --- | --- | --- |")
    for workload in args.workloads:
        seconds = measure(WORKLOADS[workload].scaled(args.scale), args.rounds)
        for name, own in seconds.items():
            ratios = (own / seconds[BASELINE])[1:]
            low, ratio, high = np.percentile(ratios, [25, 50, 75])
            times = f"{own[0]:.2f} s | {np.median(own[1:]) * 1e3:.1f} ms"
            spread = f"{ratio:.2f} ({low:.2f} to {high:.2f})"
            print(f"| `{workload}` | {name} | {times} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
