"""Runs one process for a grid of hyperparameters and seeds, and plots the runs."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_xla.data import _randomness
from tff_xla.learning._algorithms import Process, unused_values
from tff_xla.learning._data.client_ids import CohortLike
from tff_xla.learning._training.loop import train

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def sweep(
    process: Process,
    population: CohortLike,
    grid: Mapping[str, Iterable[float]],
    *,
    seeds: Iterable[int] = (0,),
    progress: bool = True,
    **options: Any,
) -> "pd.DataFrame":
    """Trains once for each combination of hyperparameters and each seed.

    All the runs share one compiled round, and each is the run that `train` gives for
    `process.with_values(...)`. A seed does not change the model's initial weights.

    Args:
        process: A process that was made with the hyperparameters in its `values`.
        population: As for `train`.
        grid: For each hyperparameter's name, the numbers to try.
        seeds: The seeds to try.
        progress: Whether to show a bar.
        **options: `rounds` and other arguments of `train`. Each run has a folder of
            its own in `checkpoints` and in `tensorboard`.

    Returns:
        A data frame with a row for each round of each run. Its columns are the grid's
        names, `seed`, `round`, and the metrics.

    Examples:
        >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
        >>> process = learning.fed_avg(
        ...     model, lambda rate: optax.sgd(rate), batch_size=1, values={"rate": 0.1}
        ... )
        >>> grid = {"rate": [0.5, 1.0]}
        >>> frame = learning.sweep(process, [[4.0]], grid, rounds=2, progress=False)
        >>> frame.groupby("rate")["loss"].last().to_dict()
        {0.5: 2.0, 1.0: 0.0}
    """
    import pandas as pd
    from tqdm import auto

    clients = _randomness.for_a_run(population)
    axes = [
        np.asarray(list(x) if np.iterable(x) else [x]).tolist() for x in grid.values()
    ]
    points = [dict(zip(grid, point, strict=True)) for point in itertools.product(*axes)]
    # All are made first, so that a mistake in the grid shows before any run.
    runs = list(
        itertools.product([(x, process.with_values(**x)) for x in points], seeds)
    )
    if not runs:
        raise ValueError("The grid and `seeds` need at least one value each.")
    varied = [name for name, axis in zip(grid, axes, strict=True) if len(axis) > 1]
    if varied and (unused := unused_values.of(process) & {*varied}):
        name = min(unused)
        raise ValueError(
            f"Nothing in the round uses the value {name!r}, so its runs would all be "
            "the same. An optimizer uses a value if it is a function with that "
            f"parameter, and `mu`, `epochs` or `steps` if it is the string {name!r}."
        )
    frames = []
    for (point, changed), seed in auto.tqdm(runs, unit="run", disable=not progress):
        labels = {**point, "seed": seed}
        name = ",".join(f"{key}={value}" for key, value in labels.items())
        folders: dict[str, Any] = {
            key: os.path.join(options[key], name)
            for key in ("checkpoints", "tensorboard")
            if options.get(key) is not None
        }
        _, history = train(
            changed, clients, seed=seed, progress=False, **options | folders
        )
        if clash := labels.keys() & {key for row in history for key in row}:
            raise ValueError(f"{sorted(clash)} are also metrics; use other names.")
        frames.append(pd.DataFrame([labels | row for row in history]))
    return pd.concat(frames, ignore_index=True)


def plot_sweep(frame: "pd.DataFrame", metric: str = "loss") -> "Figure":
    """Plots a metric of a sweep: its mean over the seeds, and its standard deviation.

    Args:
        frame: What `sweep` returned, or some of its rows.
        metric: The name of a column, such as `"eval_accuracy"`.

    Returns:
        A Matplotlib figure. It has a line for each value of the grid's first name, and
        a panel for each combination of the others.

    Examples:
        >>> import pandas as pd
        >>> runs = {"rate": 0.1, "seed": [0, 1], "round": 1, "loss": [1, 3]}
        >>> frame = pd.DataFrame(runs)
        >>> learning.plot_sweep(frame).axes[0].lines[0].get_ydata().tolist()
        [2.0]
    """
    from matplotlib import pyplot, ticker

    if metric not in frame:
        raise ValueError(f"Cannot plot {metric!r}; the columns are {[*frame]}.")
    names = [*frame][: [*frame].index("seed")]
    frame = frame[frame["round"].isin(frame.dropna(subset=metric)["round"])]
    panels = list(frame.groupby(names[1:])) if names[1:] else [((), frame)]
    width = min(len(panels), 3)
    height = -(-len(panels) // width)
    figure = pyplot.figure(figsize=(4.5 * width, 3.2 * height), layout="tight")
    for place, (point, panel) in enumerate(panels, 1):
        first = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(height, width, place, xlabel="round", sharey=first)
        for (value,), runs in panel.groupby(names[:1]) if names else [((None,), panel)]:
            # A seed that diverged leaves a gap, and does not drop out of the mean.
            table = runs.pivot(index="round", columns="seed", values=metric)
            mean, spread = table.mean(axis=1, skipna=False), table.std(axis=1, ddof=0)
            [line] = axes.plot(mean, label=value)
            axes.fill_between(
                mean.index,
                mean - spread,
                mean + spread,
                color=line.get_color(),
                alpha=0.2,
            )
        axes.set_title(
            ", ".join(f"{k} = {x}" for k, x in zip(names[1:], point, strict=True)),
            parse_math=False,
        )
        axes.set_ylabel(metric, parse_math=False)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
        axes.grid(alpha=0.3)
    if names:
        figure.axes[0].legend(title=names[0]).get_title().set_parse_math(False)
    return figure
