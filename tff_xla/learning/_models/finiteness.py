"""Warns of a loss or weights that are not finite, and names the data to blame."""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning._data import client_ids
from tff_xla.learning._federated import apply

_UNREAD = 3  # How many rounds may be under way before the oldest is waited for.
_NAMED = 5


class Data(NamedTuple):
    """What a client's data are like."""

    spec: fl.Type
    tree: Any  # The structure of a batch.


class _Round(NamedTuple):
    number: Any
    metrics: Mapping[str, Any]
    cohort: Any


class Watch:
    """Looks at each round once it has finished, and warns once in a run."""

    def __init__(self, data: Data) -> None:
        self._data, self._lock = data, threading.RLock()
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._unread: collections.deque[_Round] = collections.deque()
            self._before: list[Any] = []  # Its gradients may have spoilt the weights.
            self._first, self._warned = True, False

    def add(self, state: Any, metrics: Mapping[str, Any], cohort: Any) -> None:
        """Takes a round's results. It waits for the first, which is slow anyway."""
        if self._warned or not _is_known(metrics):
            return
        with self._lock:
            self._unread.append(_Round(state.round, dict(metrics), cohort))
            if self._first:
                self._first = False
                self.finish(state)
            while len(self._unread) > _UNREAD or (self._unread and self._is_ready()):
                self._read()

    def finish(self, state: Any) -> None:
        """Waits for all rounds, and looks at the weights too."""
        with self._lock:
            while self._unread:
                self._read()
            if self._before and not _is_finite(state.params):
                self._warn(f"The weights after round {state.round} are", self._before)
            self._before = []

    def _is_ready(self) -> bool:
        loss = self._unread[0].metrics["loss"]
        return not hasattr(loss, "is_ready") or loss.is_ready()

    def _read(self) -> None:
        number, metrics, cohort = self._unread.popleft()
        before, self._before = self._before, [cohort]
        if _is_spoilt(metrics):
            self._warn(f"The loss in round {number} is", [cohort, *before])

    def _warn(self, subject: str, cohorts: Sequence[Any]) -> None:
        self.restart()
        self._warned = True
        cause = _blame(self._data, cohorts) or (
            "No NaN or infinity was found in the cohort's data, so training may have "
            "diverged. Lower the learning rate, or look for a logarithm, a root or a "
            "quotient of 0 in the loss."
        )
        warnings.warn(f"{subject} not finite. {cause}", RuntimeWarning, stacklevel=2)


def check_evaluation(metrics: Any, state: Any, data: Data, cohort: Any) -> None:
    """Warns if the loss of a cohort, or of any of its clients, is not finite."""
    if not _is_known(metrics) or not _is_spoilt(metrics):
        return
    cause = "Neither are the weights."
    if _is_finite(state.params):
        cause = _blame(data, [cohort]) or "The weights and the data are."
    message = f"The evaluation's loss is not finite. {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _is_known(metrics: Any) -> bool:
    """They are not inside `jit` or a federated computation, or before an `await`."""
    return isinstance(metrics, Mapping) and not any(
        isinstance(x, jax.core.Tracer) for x in metrics.values()
    )


def _is_spoilt(metrics: Mapping[str, Any]) -> bool:
    """The loss of no examples is NaN, and rightly so."""
    finite = np.isfinite(np.asarray(metrics["loss"]))
    return not finite.all() and bool(np.asarray(metrics["examples"])[~finite].any())


def _is_finite(tree: Any) -> bool:
    return all(jnp.isfinite(x).all() for x in jax.tree.leaves(tree))


def _blame(data: Data, cohorts: Sequence[Any]) -> str | None:
    places: dict[str, None] = {}
    for cohort in cohorts:
        cohort, ids = client_ids.identify(cohort)
        # An iterator cannot be read again, and that must not end a run.
        # The round's own failed check must, so it is raised on entering the block.
        with tff_xla.deferred_checks(), contextlib.suppress(TypeError, ValueError):
            parts = jax.tree.leaves_with_path(jax.device_get(_search(data)(cohort)))
            places |= {
                f"`batch{jax.tree_util.keystr(path)}` of client {ids[i]!r}": None
                for path, found in parts
                for i in np.flatnonzero(found).tolist()
            }
    if not places:
        return None
    more = f" and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
    return (
        f"There is a NaN or an infinity in {', '.join([*places][:_NAMED])}{more}. "
        "Clean the data. In training, `aggregator=learning.zero_non_finite()` keeps "
        "such clients out of the weights."
    )


@functools.cache
def _search(data: Data) -> Any:
    """Returns a computation that flags each part of each client's data."""

    def non_finite(elements: Any) -> Any:
        def step(found: Any, element: Any) -> Any:
            new = jax.tree.map(lambda x: ~jnp.isfinite(x).all(), element)
            return jax.tree.map(jnp.logical_or, found, new)

        return elements.reduce(
            data.tree.unflatten([False] * data.tree.num_leaves), step
        )

    @fl.federated_computation(fl.FederatedType(data.spec, fl.CLIENTS))
    def search(cohort: Any) -> Any:
        return tff_xla.federated_stack(apply(non_finite, cohort))

    return search
