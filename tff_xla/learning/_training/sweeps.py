"""Trains for each point of a grid and each seed."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_xla.data import _randomness
from tff_xla.learning._algorithms import Process, unused_values
from tff_xla.learning._data.client_ids import CohortLike
from tff_xla.learning._training.history import History
from tff_xla.learning._training.loop import train
from tff_xla.learning._training.rounds import IterativeProcess

if TYPE_CHECKING:
    import pandas as pd

# Each list of a history that is added up over the rounds, and the column of its sums.
TOTALS = {"bytes_down": "total_bytes_down", "bytes_up": "total_bytes_up"}

Axis = list[tuple[Any, Any]]  # For each choice, its label and what the run gets.
Run = dict[str, int]  # For each axis, the place of its choice.


def sweep(
    process: IterativeProcess[Any] | Callable[..., IterativeProcess[Any]],
    population: CohortLike | Callable[..., CohortLike],
    grid: Mapping[str, Any] | None = None,
    *,
    seeds: Iterable[int] = (0,),
    per_run: Callable[..., Mapping[str, Any]] | None = None,
    progress: bool = True,
    **options: Any,
) -> "pd.DataFrame":
    """Trains once for each combination of a grid's choices and each seed.

    `process`, `population` and `per_run` can be functions. Each gets the `seed` and
    the grid's names, as far as it has parameters for them. The other names are
    hyperparameters, which go to `process.with_values` and need no new compilation.

    Args:
        process: As for `train`, or a function that makes one. With a parameter `seed`
            it can draw the first weights anew. Each process is compiled.
        population: As for `train`, or a function that makes one, such as a partition
            from the seed. It must give the same for the same arguments.
        grid: For each name, the choices to try: numbers or strings, or a mapping from
            labels to anything, such as `{"FedAvg": learning.fed_avg}`.
        seeds: The seeds to try.
        per_run: Is called before each run, and returns arguments of `train` for that
            run alone, such as a callback or a sampler that remembers something.
        progress: Whether to show a bar.
        **options: `rounds` and other arguments of `train`, for all the runs. Each run
            has a folder of its own in `checkpoints` and in `tensorboard`, so the same
            call resumes the sweep.

    Returns:
        A data frame with a row for each round of each run. Its columns are the grid's
        names, `seed`, `round`, the metrics, and the bytes up to that round:
        `total_bytes_down` and `total_bytes_up`. See `sweep_table` and `plot_sweep`.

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

    if "seed" in (grid := grid or {}) or "seed" in options:
        raise ValueError("A sweep takes its seeds as `seeds=[...]`.")
    axes = {name: _axis(name, x) for name, x in {**grid, "seed": seeds}.items()}
    places = itertools.product(*(range(len(axis)) for axis in axes.values()))
    if not (runs := [dict(zip(axes, x, strict=True)) for x in places]):
        raise ValueError("The grid and `seeds` need at least one value each.")
    makes_process = callable(process) and (
        inspect.isclass(process) or not hasattr(process, "next")
    )
    processes = _Maker("process", process, axes, is_function=makes_process)
    clients = _Maker("population", population, axes, is_function=callable(population))
    own = _Maker("per_run", per_run or {}, axes, is_function=per_run is not None)
    taken = {"seed", *processes.names, *clients.names, *own.names}

    @functools.lru_cache(1)
    def population_at(key: tuple[int, ...]) -> Any:
        return _randomness.for_a_run(clients.make(key))

    @functools.lru_cache(1)
    def process_at(key: tuple[int, ...]) -> tuple[Any, list[str]]:
        made = processes.make(key)
        return made, _hyperparameters(made, axes, taken, processes.names)

    def run(at: Run) -> "pd.DataFrame":
        labels = {name: axes[name][i][0] for name, i in at.items()}
        name = ",".join(f"{k}={x}" for k, x in labels.items()).replace(os.sep, "%2F")
        folders = {
            key: os.path.join(options[key], name)
            for key in ("checkpoints", "tensorboard")
            if options.get(key) is not None
        }
        try:
            made, names = process_at(processes.key(at))
            if names:
                made = made.with_values(**{k: axes[k][at[k]][1] for k in names})
            more = own.make(own.key(at))
            if not isinstance(more, Mapping):
                raise TypeError(
                    "`per_run` returns a dict of arguments of `train`, such as "
                    f"`{{'callback': ...}}`, got {more!r}."
                )
            given = {"progress": False, **options, **folders, **more}
            data = population_at(clients.key(at))
            return _frame(labels, train(made, data, seed=labels["seed"], **given)[1])
        except Exception as error:
            error.add_note(f"This is the sweep's run {name}.")
            raise

    # Runs that share a process follow each other, so that only one is held at a time.
    order = sorted(runs, key=lambda at: (processes.key(at), clients.key(at)))
    bar = auto.tqdm(order, unit="run", disable=not progress)
    frames = {tuple(at.values()): run(at) for at in bar}
    return pd.concat([frames[key] for key in sorted(frames)], ignore_index=True)


class _Maker:
    """An argument of `sweep`, which may be a function of some of the axes' names."""

    def __init__(
        self, argument: str, given: Any, axes: dict[str, Axis], *, is_function: bool
    ) -> None:
        self._given, self._axes, self._is_function = given, axes, is_function
        signature = inspect.signature(given) if is_function else inspect.Signature()
        self.names = [k for k in axes if k in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self.names))
        except TypeError as error:
            raise TypeError(
                f"`{argument}` is a function, and gets only {[*axes]}: {error}."
            ) from None

    def key(self, run: Run) -> tuple[int, ...]:
        """Returns what is the same for the runs that get the same result."""
        return tuple(run[name] for name in self.names)

    def make(self, key: tuple[int, ...]) -> Any:
        chosen = {k: self._axes[k][i][1] for k, i in zip(self.names, key, strict=True)}
        return self._given(**chosen) if self._is_function else self._given


def _axis(name: str, given: Any) -> Axis:
    if isinstance(given, Mapping):
        return list(given.items())
    choices = [given] if isinstance(given, str) or not np.iterable(given) else [*given]
    choices = [x.tolist() if hasattr(x, "tolist") else x for x in choices]
    if odd := [x for x in choices if not _is_label(x)]:
        raise TypeError(
            f"The choice {odd[0]!r} for {name!r} has no name for a table or for a "
            f"folder. Give each a label, as in `{{'FedAvg': fed_avg}}`."
        )
    # Where one is a fraction, the folder for 1 is that for 1.0.
    are_floats = {*map(type, choices)} == {int, float}
    return [(float(x) if are_floats and name != "seed" else x, x) for x in choices]


def _is_label(choice: Any) -> bool:
    if isinstance(choice, list | tuple):
        return all(map(_is_label, choice))
    return choice is None or isinstance(choice, int | float | str)


def _hyperparameters(
    process: Any, axes: dict[str, Axis], taken: set[str], fixed: list[str]
) -> list[str]:
    """Returns the names that go to `with_values`, and tries each choice before a run.

    Args:
        process: One of the sweep's.
        axes: Those of the sweep.
        taken: The names that some function has a parameter for.
        fixed: Those of them that the process was made from.
    """
    has = process._values.common if isinstance(process, Process) else {}
    names = [
        k for k in axes if k not in taken or (k in has and k not in {"seed", *fixed})
    ]
    if names and not hasattr(process, "with_values"):
        raise ValueError(
            f"Nothing takes the grid's {names[0]!r}. Make `process` a function with "
            "that parameter, which returns a process."
        )
    for name in names:
        for _, choice in axes[name]:
            process.with_values(**{name: choice})
    varied = {k for k in names if k in has and k not in taken and len(axes[k]) > 1}
    if varied and (unused := unused_values.of(process) & varied):
        name = min(unused)
        raise ValueError(
            f"Nothing in the round uses the value {name!r}, so its runs would all be "
            "the same. An optimizer uses a value if it is a function with that "
            f"parameter, and `mu`, `epochs` or `steps` if it is the string {name!r}."
        )
    return names


def _frame(labels: dict[str, Any], history: History) -> "pd.DataFrame":
    import pandas as pd

    metrics = {key for row in history for key in row}
    if clash := {*labels, *TOTALS.values()} & metrics:
        raise ValueError(f"{sorted(clash)} are also metrics; use other names.")
    # After a round whose bytes are not known, the sums are NaN.
    totals = {
        column: np.cumsum(np.array(getattr(history, name), float))
        for name, column in TOTALS.items()
    }
    return pd.DataFrame([labels | row for row in history]).assign(**totals)
