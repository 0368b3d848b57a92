"""The local computation around a client's step. `server.py` has the other end."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators
from tff_xla.learning._algorithms import parts
from tff_xla.learning._algorithms.batching import Batching
from tff_xla.learning._algorithms.client import Client
from tff_xla.learning._algorithms.report import Report
from tff_xla.learning._algorithms.trainer import Message, Trainer
from tff_xla.learning._algorithms.values import Given, Values
from tff_xla.learning._federated import (
    Dataset,
    Metrics,
    PyTree,
    apply,
    is_key,
    promoted,
)
from tff_xla.learning._metrics import Formula, Totals
from tff_xla.learning._metrics.totals import over_clients
from tff_xla.learning._models import local_weights
from tff_xla.learning._models.model import Model, Weights

ServerStep = Callable[..., tuple[PyTree, ...]]
# From the seed and the round to the ids, new `values` and metrics.
Schedule = Callable[[int, int], tuple[Iterable[object], Given, Mapping[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """What sets one process apart from another."""

    client_step: Callable[[Client], Report]
    server_step: ServerStep | None
    batching: Batching
    settings: dict[str, Any]  # A run resumes from a checkpoint only with the same ones.
    shared: PyTree  # The first state at the server,
    client_state: PyTree  # and that at each client, with its local weights.
    values: Values
    schedule: Schedule | None
    update_bytes: int | None
    shared_bytes: int
    sends_gradients: bool = False  # If so, the only step is that of the server.


class Sent(NamedTuple):
    """What leaves one client's local computation."""

    update: PyTree
    weight: jax.Array
    totals: Totals
    extra: PyTree
    model_state: PyTree  # Its change, times the weight
    state_weight: jax.Array  # that this is.
    kept: PyTree
    each: PyTree
    mask: PyTree


@dataclasses.dataclass
class Shown:
    """What the trace of a client's step has shown."""

    sends_update: bool = True
    trains_part: bool = False
    gets_part: bool = False  # It trains nothing but the part that it reports.


class Steps:
    """Runs an algorithm's step at a client, and checks what it returns."""

    def __init__(self, model: Model, algorithm: Algorithm) -> None:
        self._trainer, self._algorithm = Trainer(model, algorithm.batching), algorithm
        self._local = local_weights.unstored(algorithm.client_state)[0]
        # Tracing the client's step shows these.
        self._formulas: dict[str, Formula] = {}
        self._count_dtype: list[Any] = []
        self.shown = Shown()

    def check_counts(self, values: Values) -> None:
        """Checks the values that the step, once traced, takes for epochs or steps."""
        for name in self._trainer.counted_by:
            values.require_count(name)

    def check_statistics(self) -> None:
        """Refuses a step that, once traced, trains parts of a model with statistics."""
        model = self._trainer.model
        if not self.shown.trains_part:
            return
        numbered, tree = jax.tree.flatten(model.state)
        averaged = jax.tree.leaves(
            self.averaged(jax.tree.unflatten(tree, range(len(numbered))))
        )
        if any(i in averaged and not is_key(numbered[i]) for i in model._statistics()):
            raise ValueError(
                "The model keeps statistics, as batch norm does, and with a `mask` "
                "their mean would mix those of different parts. Keep them at the "
                "clients with `local=`, or use a model without them."
            )

    def aggregated(self, params: PyTree) -> PyTree:
        """Returns the weights that are not local."""
        return local_weights.without(params, self._local["params"])

    def averaged(self, model_state: PyTree) -> PyTree:
        """Returns the part of the model's state that is not local."""
        return local_weights.without(model_state, self._local["model_state"])

    def client_step(
        self, message: Message, data: Dataset, key: jax.Array, given: PyTree
    ) -> Sent:
        """Runs the algorithm's step. `given` has the client's state and values."""
        local, state = local_weights.unstored(given["own"])
        weights = local_weights.with_local(message.weights, local)
        values = message.values | given.get("values", {})
        message = message._replace(weights=weights, values=values)
        client = Client._of(self._trainer, message, data, key, state)
        returned = self._algorithm.client_step(client)
        report = self._completed(returned, weights, state, data)
        if local["params"] and report.params is None:
            raise ValueError(
                "With `local`, a client's `Report` needs its new `params`."
            )
        shown, params = self.shown, report.params
        shown.sends_update = returned.update is not None
        masks = [mask for mask, _ in client._parts]
        shown.trains_part = any(mask is not None for mask in masks)
        shown.gets_part = shown.trains_part and all(x is returned.mask for x in masks)
        if shown.trains_part and local["params"]:
            # Outside the part that was trained, they are as before, and not 0.
            own = (mask for mask, last in client._parts if last is params)
            if (part := next(own, report.mask)) is not None:
                params = jax.tree.map(jnp.where, part, params, weights.params)
        new = Weights(params, report.model_state, None)
        local = _checks.conformed(
            "`Report.params`", local_weights.taken(new, local), local
        )
        change, state_weight = _weighted_change(
            self.averaged(weights.state),
            self.averaged(report.model_state),
            report.weight,
        )
        return Sent(
            self.aggregated(parts.only(report.mask, report.update)),
            report.weight,
            self._totals(client, returned, report),
            report.extra,
            change,
            state_weight,
            local_weights.stored(local, report.state),
            report.each,
            None if report.mask is None else self.aggregated(report.mask),
        )

    def _totals(self, client: Client, returned: Report, report: Any) -> Totals:
        counted, sums = client._origins.of_count(returned.examples), {}
        examples = counted.totals.examples if counted else report.examples
        for name, value in report.metrics.items():
            given = returned.metrics[name]
            if origin := client._origins.of_metric(given, returned.examples):
                self._formulas[name], sums[name] = origin
            else:
                self._formulas[name] = mean = Formula(value.shape)
                sums[name] = mean.weighted(jnp.where(examples > 0, value, 0), examples)
        # A 64-bit result would make the host wait for each round. So a count that may
        # not fit an int32, which is one of tokens or a step's own, is a float.
        large = (
            counted.measures.counts_tokens if counted else returned.examples is not None
        )
        self._count_dtype[:] = [float if large else jnp.int32]
        return Totals.of(examples, sums)

    def _completed(
        self, report: Any, weights: Weights, state: PyTree, data: Dataset
    ) -> Any:
        """Returns the report with its defaults filled in, or says what is wrong."""
        if not isinstance(report, Report):
            raise TypeError(
                "A client's step returns a `learning.Report`, such as that of "
                f"`client.train(...)`, but this returned a {type(report).__name__}."
            )
        if report.extra is not None and self._algorithm.server_step is None:
            raise ValueError(
                "`Report.extra` is for a `server_step`, but there is none."
            )
        if report.state is not None and state is None:
            raise ValueError("`Report.state` needs a first one: pass `client_state=`.")
        if not isinstance(report.metrics, Mapping) or {"examples", "round"} & {
            *report.metrics
        }:
            raise ValueError(
                "`Report.metrics` is a dict, without `examples` or `round`."
            )
        needs_size = report.weight is None or report.examples is None
        size = self._algorithm.batching.size(data) if needs_size else 0
        defaults = {
            "update": jax.tree.map(jnp.zeros_like, promoted(weights.params)),
            "weight": jnp.asarray(size, float),
            "state": state,
            "model_state": weights.state,
        }
        fields = {
            name: like
            if getattr(report, name) is None
            else _checks.conformed(f"`Report.{name}`", getattr(report, name), like)
            for name, like in defaults.items()
        }
        fields["examples"] = jnp.asarray(
            size if report.examples is None else report.examples
        )
        _checks.conformed("`Report.examples`", fields["examples"], jnp.zeros(()))
        metrics = {k: jnp.asarray(x).astype(float) for k, x in report.metrics.items()}
        extra = jax.tree.map(
            lambda x: jnp.asarray(x) + 0, report.extra
        )  # Counts flags.
        fields["each"] = jax.tree.map(jnp.asarray, report.each)
        if report.mask is not None:
            fields["mask"] = parts.checked("`Report.mask`", report.mask, weights.params)
        return report._replace(**fields, metrics=metrics, extra=extra)

    def metrics(self, totals: Totals) -> Metrics:
        """Returns a round's metrics, from the sum of the clients' totals."""
        metrics = {
            name: formula.value(name, totals.parts(name)).astype(float)
            for name, formula in self._formulas.items()
        }
        return metrics | {"examples": totals.examples.astype(*self._count_dtype)}


def summed(sent: fl.Value) -> fl.Value:
    """Adds up what bypasses the aggregator: the totals, and then the `summands`."""
    sums = fl.federated_sum(apply(summands, sent))
    return fl.federated_zip((over_clients(sent.totals), sums[0], sums[1], sums[2]))


def summands(sent: Sent) -> PyTree:
    """Returns that of which the server needs the plain sum."""
    return jax.tree.map(_widened, sent.extra), sent.model_state, sent.state_weight


def _widened(x: jax.Array) -> jax.Array:
    """A sum over clients would wrap or round in a narrow dtype."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return promoted(x)
    # Sums of masks for secure aggregation are meant to wrap.
    return x if x.dtype in (np.uint32, np.uint64) else x.astype(np.int64)


def _weighted_change(
    old: PyTree, new: PyTree, weight: jax.Array
) -> tuple[PyTree, jax.Array]:
    # A constant in the state, such as a mask, may hold infinities.
    change = jax.tree.map(
        lambda a, b: jnp.where(a == b, 0, a - b), *promoted((new, old))
    )
    change, weight, _ = aggregators.drop_non_finite(change, weight)
    return jax.tree.map(lambda x: x * weight.astype(x.dtype), change), weight
