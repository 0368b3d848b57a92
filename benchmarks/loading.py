"""Times the loading of a large table, against NumPy's stable sort and gather."""

import statistics
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import pandas as pd

from tff_xla import data, learning

ROWS, COLUMNS, CLIENTS = 3_000_000, 20, 100_000


def main() -> None:
    rng = np.random.default_rng(0)
    x, ids = rng.random((ROWS, COLUMNS), np.float32), rng.integers(CLIENTS, size=ROWS)
    names = [f"x{i}" for i in range(COLUMNS)]
    frame = pd.DataFrame(dict(zip(names, x.T, strict=True)) | {"user": ids})
    loaders: dict[str, Callable[[], object]] = {
        "NumPy": lambda: x[np.argsort(ids, kind="stable")],
        "`data.from_table`": lambda: data.from_table(
            frame, client="user", features=names
        ),
        "`learning.population`": lambda: learning.population(x, ids),
    }
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(5):
        for name, load in loaders.items():
            start = time.perf_counter()
            load()
            seconds[name].append(time.perf_counter() - start)
    print("| Loader | Seconds | Over NumPy's | Peak memory, over the data's |")
    print("| --- | --- | --- | --- |")
    for name, load in loaders.items():
        tracemalloc.start()
        load()
        peak = tracemalloc.get_traced_memory()[1] / x.nbytes
        tracemalloc.stop()
        ratio = statistics.median(np.divide(seconds[name], seconds["NumPy"]))
        median = statistics.median(seconds[name])
        print(f"| {name} | {median:.2f} | {ratio:.2f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
