"""A value that gives each client its neighbours, with a weight for each."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tff_xla.learning._data import client_ids


def neighbours(
    name: str, graph: Mapping[Hashable, Any], degree: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each node's neighbours, by their places in `graph`, and their weights.

    Each is filled up with itself, at the weight 0, to `degree` or to the most of any.
    """
    places = {client: place for place, client in enumerate(graph)}
    rows, weights = [], []
    for client, edges in graph.items():
        if not hasattr(edges, "items"):
            raise TypeError(
                f"The value {name!r} is a graph, so it needs a dict from neighbours to "
                f"weights for each client, but {client!r} has {edges!r}."
            )
        own = {client_ids.plain(other): weight for other, weight in edges.items()}
        if unknown := [other for other in own if other not in places]:
            raise ValueError(
                f"In the graph {name!r}, the client {client!r} has the neighbour "
                f"{unknown[0]!r}, which is not one of its nodes. Each node needs an "
                "entry, even if that is `{}`."
            )
        if odd := [x for x in own.values() if np.ndim(x) or hasattr(x, "items")]:
            raise TypeError(
                f"In the graph {name!r}, each edge has one number, but one of "
                f"{client!r} has {odd[0]!r}."
            )
        rows.append([places[other] for other in own])
        weights.append([*own.values()])
    most = max(1, *map(len, rows))
    if most > (degree := degree or most):
        raise ValueError(
            f"In the schedule's graph {name!r} a client has {most} neighbours, but in "
            f"that of `values` none has more than {degree}. Give one there as many."
        )
    rows = [row + [place] * (degree - len(row)) for place, row in enumerate(rows)]
    weights = [row + [0] * (degree - len(row)) for row in weights]
    return np.array(rows, np.int32), np.array(weights, float)


def within(
    cohort: np.ndarray, others: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Turns the neighbours' places in the graph into their rows in the cohort.

    One that is not in the cohort becomes the client itself, at the weight 0.
    """
    order = np.argsort(cohort)
    rows = order[np.searchsorted(cohort[order], others).clip(max=len(cohort) - 1)]
    present, own = cohort[rows] == others, np.arange(len(cohort))[:, None]
    return np.where(present, rows, own).astype(np.int32), np.where(present, weights, 0)
