"""Warns of a loss or weights that are not finite, and names the data that cause it."""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning._data.client_ids import CohortLike, identify
from tff_xla.learning._federated import Dataset, Metrics, PyTree, apply, is_concrete

_UNREAD = 3  # How many rounds may be under way before the oldest is waited for.
_NAMED = 5  # How many places in the data a warning lists.


class DataType(NamedTuple):
    """The type of a client's data."""

    type_spec: fl.SequenceType
    tree: jax.tree_util.PyTreeDef  # The structure of a batch.


_Round = tuple[jax.Array, Metrics, CohortLike]  # The first is its number.


class LossMonitor:
    """Checks the loss of each round, and warns once in a run.

    Rounds run asynchronously, and reading a loss at once would make the host wait for
    the devices. So rounds are queued, and read when they have finished.
    """

    def __init__(self, data: DataType) -> None:
        self._data, self._lock = data, threading.RLock()
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._unread: collections.deque[_Round] = collections.deque()
            # The cohort of the last round read, if any. A round's loss is taken before
            # its step, so bad data may show only in the loss of the next.
            self._before: list[CohortLike] = []
            self._first, self._warned = True, False

    def add(self, state: PyTree, metrics: Metrics, cohort: CohortLike) -> None:
        """Takes a round's results. It waits for the first, which is slow anyway."""
        if self._warned or not _is_concrete(metrics) or "loss" not in metrics:
            return
        with self._lock:
            self._unread.append((state.round, dict(metrics), cohort))
            if self._first:
                self._first = False
                self.finish(state)
            while len(self._unread) > _UNREAD or (self._unread and self._is_ready()):
                self._read()

    def finish(self, state: PyTree) -> None:
        """Waits for all rounds, and looks at the weights too."""
        with self._lock:
            while self._unread:
                self._read()
            if self._before and not _is_finite(state.params):
                self._warn(f"The weights after round {state.round} are", self._before)
            self._before = []

    def _is_ready(self) -> bool:
        _, metrics, _ = self._unread[0]
        return not hasattr(metrics["loss"], "is_ready") or metrics["loss"].is_ready()

    def _read(self) -> None:
        number, metrics, cohort = self._unread.popleft()
        before, self._before = self._before, [cohort]
        if _is_bad_loss(metrics):
            self._warn(f"The loss in round {number} is", [cohort, *before])

    def _warn(self, subject: str, cohorts: Sequence[CohortLike]) -> None:
        self.restart()
        self._warned = True
        cause = _find_bad_data(self._data, cohorts) or (
            "No NaN or infinity was found in the cohort's data, so training may have "
            "diverged. Lower the learning rate, or look for a logarithm, a root or a "
            "quotient of 0 in the loss. In a step of your own, the metrics of a client "
            "without data are NaN."
        )
        warnings.warn(f"{subject} not finite. {cause}", RuntimeWarning, stacklevel=2)


def check_evaluation(
    metrics: Metrics, params: PyTree, data: DataType, cohort: CohortLike
) -> None:
    """Warns if the loss of a cohort, or of any of its clients, is not finite."""
    if not _is_concrete(metrics) or not _is_bad_loss(metrics):
        return
    cause = "Neither are the weights."
    if _is_finite(params):
        cause = _find_bad_data(data, [cohort]) or "The weights and the data are."
    message = f"The evaluation's loss is not finite. {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _is_concrete(metrics: object) -> bool:
    """Metrics have no values in `jit` or a federated computation, or until awaited."""
    return isinstance(metrics, Mapping) and is_concrete(list(metrics.values()))


def _is_bad_loss(metrics: Metrics) -> bool:
    """Tells whether a loss is not finite. That of no examples is rightly NaN."""
    finite = np.isfinite(np.asarray(metrics["loss"]))
    return not finite.all() and bool(np.asarray(metrics["examples"])[~finite].any())


def _is_finite(tree: PyTree) -> bool:
    """NumPy looks where it can, since JAX would compile two programs for each shape."""
    return all(
        (np if getattr(x, "is_fully_replicated", False) else jnp).isfinite(x).all()
        for x in jax.tree.leaves(tree)
    )


def _find_bad_data(data: DataType, cohorts: Sequence[CohortLike]) -> str | None:
    """Returns sentences that name the cohorts' data that are not finite, if any."""
    places: dict[str, None] = {}
    for cohort in cohorts:
        cohort, ids = identify(cohort)
        # Data from an iterator cannot be read again, which must not end the run. A
        # check that the round failed must end it; `deferred_checks` raises that first.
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
def _search(data: DataType) -> fl.framework.ConcreteComputation:
    """Returns a computation that flags each part of each client's data."""

    def step(found: PyTree, element: PyTree) -> PyTree:
        new = jax.tree.map(lambda x: ~jnp.isfinite(x).all(), element)
        return jax.tree.map(jnp.logical_or, found, new)

    def non_finite(elements: Dataset) -> PyTree:
        flags = jax.tree.unflatten(data.tree, [False] * data.tree.num_leaves)
        return elements.reduce(flags, step)

    @fl.federated_computation(fl.FederatedType(data.type_spec, fl.CLIENTS))
    def search(cohort: fl.Value) -> fl.Value:
        return tff_xla.federated_stack(apply(non_finite, cohort))

    return search
