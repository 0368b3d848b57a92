"""`History`."""

import math
from typing import Any

EVALUATED = "eval_"


class History(list[dict[str, Any]]):
    """A dict of metrics for each round. Those of evaluations begin with `eval_`.

    >>> History([{"round": 1, "loss": 0.5}]).to_pandas().loss[1].item()
    0.5
    """

    def to_pandas(self) -> Any:
        """Returns a `pandas.DataFrame` indexed by round."""
        import pandas as pd

        return pd.DataFrame(self or {"round": []}).set_index("round")

    def plot(self, *metrics: str) -> Any:
        """Returns a Matplotlib figure with a panel for each metric, by default all."""
        from matplotlib import pyplot, ticker

        frame = self.to_pandas().select_dtypes("number")
        known = dict.fromkeys(name.removeprefix(EVALUATED) for name in frame)
        names = metrics or [name for name in known if name != "examples"]
        if not names or any(n not in known and n not in frame for n in names):
            raise ValueError(f"Cannot plot {[*names]}; the metrics are {[*known]}.")
        width = min(len(names), 3)
        height = math.ceil(len(names) / width)
        figure = pyplot.figure(figsize=(4.5 * width, 3.2 * height), layout="tight")
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(height, width, place, xlabel="round")
            for column in filter(frame.__contains__, (name, EVALUATED + name)):
                if column.startswith(EVALUATED):
                    axes.plot(frame[column].dropna(), "C1.-", label="evaluation")
                else:
                    axes.plot(frame[column], "C0", label="training")
            axes.set_title(name, parse_math=False)
            axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
            axes.grid(alpha=0.3)
            axes.legend()
        return figure
