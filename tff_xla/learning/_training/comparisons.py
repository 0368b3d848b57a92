"""Tables and plots of the runs of a sweep."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tff_xla.learning._training.sweeps import TOTALS

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# Each column of what a target costs, and the sweep's column that it is read from.
_COSTS = {"rounds": "round"} | TOTALS


def sweep_table(
    frame: "pd.DataFrame",
    metric: str = "loss",
    *,
    take: Literal["last", "max", "min"] = "last",
    at_least: float | None = None,
    at_most: float | None = None,
    format: str | None = ".4g",
) -> "pd.DataFrame":
    """Makes the table of a sweep: the mean over the seeds, and the standard deviation.

    No run is left out of a mean. If its value is NaN, so is the mean. If it misses the
    target, all its rounds and bytes count, and the cell is a bound, such as `> 37.5`.

    Args:
        frame: What `sweep` returned, or some of its rows.
        metric: The name of a column, such as `"eval_accuracy"`.
        take: Which value stands for a run: its last, its largest or its smallest.
        at_least: A target, which a run reaches once the metric is this or more.
        at_most: Likewise, for a metric that falls.
        format: How to write the metric, such as `".1%"`. With `None` the table has
            numbers: each cell becomes the columns `mean` and `std`, and a bound NaN.

    Returns:
        A data frame with a row for each point of the grid, and the columns `runs` and
        the metric. With a target it also has how many runs `reached` it, and the
        `rounds`, `bytes_down` and `bytes_up` until they first did. The deviation is
        that of a sample, with n - 1, so one run has none.

    Examples:
        >>> import pandas as pd
        >>> runs = {"seed": [0, 0, 1, 1], "round": [1, 2, 1, 2], "loss": [3, 1, 4, 3]}
        >>> table = learning.sweep_table(pd.DataFrame(runs), at_most=3)
        >>> table["loss"].item(), table["rounds"].item()
        ('2 ± 1.414', '1.5 ± 0.7')
    """
    import pandas as pd

    names = _grid_names(frame, metric)
    if take not in ("last", "max", "min"):
        raise ValueError(f'`take` is "last", "max" or "min", got {take!r}.')
    if at_least is not None and at_most is not None:
        raise ValueError("Give either `at_least` or `at_most`, not both.")
    if metric in ("runs", "reached", *_COSTS):
        raise ValueError(f"The table has its own {metric!r}. Rename that column.")
    if not pd.api.types.is_numeric_dtype(frame[metric]):
        raise ValueError(f"{metric!r} is not one number for each round.")
    frame = _hashable(frame, names).reset_index(drop=True)
    if frame.duplicated([*names, "seed", "round"]).any():
        raise ValueError(
            f"Several runs have the same {[*names, 'seed']}. To join sweeps, put the "
            "columns that tell them apart before `seed`."
        )
    labels, points = zip(*_groups(frame, names, sort=False), strict=True)
    rows = []
    for point in points:
        runs = [run for _, run in point.sort_values("round").groupby("seed")]
        values = [
            x[metric].iloc[-1] if take == "last" else x[metric].agg(take) for x in runs
        ]
        row = {"runs": len(runs)} | _cell(metric, values, format)
        if at_least is not None or at_most is not None:
            hits = [
                x[metric] >= at_least if at_most is None else x[metric] <= at_most
                for x in runs
            ]
            row |= _costs(runs, hits, as_text=format is not None)
        rows.append(row)
    table = pd.DataFrame(rows)
    if names:
        table.index = pd.DataFrame(labels, columns=names).set_index(names).index
    if format is None:
        table.columns = pd.MultiIndex.from_tuples(
            x if isinstance(x, tuple) else (x, "") for x in table
        )
    return table


def _costs(
    runs: list["pd.DataFrame"], hits: list["pd.Series"], *, as_text: bool
) -> dict[Any, Any]:
    """Returns what the runs spent until their first hit, or else in all."""
    reached = sum(bool(x.any()) for x in hits)
    ends = [x.idxmax() if x.any() else x.index[-1] for x in hits]
    cells: dict[Any, Any] = {"reached": reached}
    for name, column in _COSTS.items():
        if column in runs[0]:
            spent = [run.at[end, column] for run, end in zip(runs, ends, strict=True)]
            format = (".1f" if name == "rounds" else ",.0f") if as_text else None
            cells |= _cell(name, spent, format, is_bound=reached < len(runs))
    return cells


def _cell(
    name: str, values: list[Any], format: str | None, *, is_bound: bool = False
) -> dict[Any, Any]:
    """Returns the columns for the mean of `values`: one of text, or two of numbers."""
    with np.errstate(invalid="ignore"):  # A run may have diverged to infinity.
        mean = np.mean(values)
        std = np.std(values, ddof=1) if len(values) > 1 else np.nan
    if format is None:
        mean, std = (np.nan, np.nan) if is_bound else (mean, std)
        return {(name, "mean"): mean, (name, "std"): std}
    if not np.isfinite(mean):
        return {name: str(mean)}
    if is_bound:
        return {name: f"> {mean:{format}}"}
    return {name: f"{mean:{format}}" + f" ± {std:{format}}" * (len(values) > 1)}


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

    names = _grid_names(frame, metric)
    frame = frame[frame["round"].isin(frame.dropna(subset=metric)["round"])]
    panels = _groups(_hashable(frame, names), names[1:], sort=True)
    width = min(len(panels), 3)
    height = -(-len(panels) // width)
    figure = pyplot.figure(figsize=(4.5 * width, 3.2 * height), layout="tight")
    for place, (point, panel) in enumerate(panels, 1):
        first = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(height, width, place, xlabel="round", sharey=first)
        for label, runs in _groups(panel, names[:1], sort=True):
            # A seed that diverged leaves a gap, and does not drop out of the mean.
            table = runs.pivot(index="round", columns="seed", values=metric)
            mean, spread = table.mean(axis=1, skipna=False), table.std(axis=1, ddof=0)
            [line] = axes.plot(mean, label=str(*label))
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


def _hashable(frame: "pd.DataFrame", names: list[str]) -> "pd.DataFrame":
    """Makes tuples of labels that are lists, such as the widths of some layers."""

    def label(x: Any) -> Any:
        return tuple(map(label, x)) if isinstance(x, list | tuple) else x

    mixed = [name for name in names if frame[name].dtype == object]
    return frame.assign(**{name: frame[name].map(label) for name in mixed})


def _groups(
    frame: "pd.DataFrame", names: list[str], *, sort: bool
) -> list[tuple[tuple[Any, ...], "pd.DataFrame"]]:
    """Divides the rows by their labels, of which one may be `None`."""
    if not names:
        return [((), frame)]
    return list(frame.groupby(names, sort=sort, dropna=False, observed=True))


def _grid_names(frame: "pd.DataFrame", metric: str) -> list[str]:
    """Returns the columns before `seed`, once it is sure that `metric` is one too."""
    for name in metric, "seed", "round":
        if name not in frame:
            raise ValueError(f"There is no column {name!r}; the sweep has {[*frame]}.")
    if frame.empty:
        raise ValueError("The sweep's frame has no rows.")
    return [*frame][: [*frame].index("seed")]
