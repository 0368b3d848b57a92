"""The federated computation that all the algorithms share.

The server broadcasts its weights, each client runs the algorithm's step, the aggregator
combines their updates, and the server's optimizer takes a step along the result.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import federated_language as fl
import jax
from federated_language import Value

import tff_xla
from tff_xla.learning._aggregators import aggregators, leaks, traffic
from tff_xla.learning._aggregators.noise import Noise
from tff_xla.learning._algorithms import accountant, parts, payloads
from tff_xla.learning._algorithms.stacks import Stacks
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._algorithms.steps import Algorithm, Steps, summed
from tff_xla.learning._algorithms.trainer import Message
from tff_xla.learning._federated import Metrics, PyTree, apply, round_keys
from tff_xla.learning._metrics import Totals
from tff_xla.learning._models.model import Weights


@dataclasses.dataclass
class FederatedRound:
    """What a round is made of. `steps.py` and `server.py` have the code at each end."""

    algorithm: Algorithm
    steps: Steps
    stacks: Stacks
    aggregator: aggregators.Aggregator
    noise: Sequence[Noise]  # The states of its private aggregators.
    first: State  # Only its shapes.
    client_step: Callable[..., PyTree]
    decide: Callable[..., PyTree]
    server_step: Callable[..., PyTree]
    has_client_metrics: bool = False
    payload: payloads.Payload = dataclasses.field(init=False)  # Tracing shows it.

    def computation(self, types: Iterable[fl.Type]) -> fl.Computation:
        """Traces the round, for the types of `Process.arguments`."""
        has_values = self.algorithm.values.common
        body = self._round if has_values else self._round_without_values
        return fl.federated_computation(body, *types)

    def _round_without_values(
        self, state: Value, frozen: Value, data: Value, clients: Value
    ) -> Value:
        return self._round(state, frozen, data, clients, apply(_no_values, state.round))

    def _round(
        self, state: Value, frozen: Value, data: Value, clients: Value, values: Value
    ) -> Value:
        keys, other_keys = round_keys(state.seed, state.round, clients.tag).split()
        message = fl.federated_broadcast(apply(_message, state, frozen, values))
        sent = apply(self.client_step, message, data, keys.clients, clients)
        state = accountant.in_round(state, self.noise)
        stacks = self.stacks.gathered(sent, clients)
        masks = sent.mask if traffic.tensors_of(sent.mask) else None
        sees_each = stacks is not None or self.has_client_metrics
        accountant.check_reports(self.noise, sees_each, masks is not None)
        start = leaks.position()
        with traffic.measuring(sent.update) as encodings:
            given = state.aggregator, sent.update, sent.weight, other_keys
            aggregator, update, measured = aggregators.run(
                self.aggregator, *given, masks=masks
            )
        found = leaks.since(start, (aggregator, update))
        beside = traffic.bytes_of(sent.extra) + traffic.bytes_of(sent.model_state)
        accountant.check_round(self.noise, found, beside > 0)

        sums, kept, more, returned = summed(sent), sent.kept, {}, 0
        metrics = [fl.federated_zip(measured)] if measured else []
        if stacks is not None:  # Apart, since it is traced for several sizes of cohort.
            decided = apply(self.decide, state, values, update, sums[1], stacks)
            update, more["shared"] = decided.update, decided.shared
            metrics.insert(0, decided.metrics)
            if traffic.tensors_of(decided.states):
                kept = self.stacks.dealt(decided.states, kept, clients)
                returned = self.stacks.state_bytes
        if self.has_client_metrics:
            metrics.append(tff_xla.federated_stack(apply(self._of_client, sent.totals)))
        up = beside + traffic.bytes_of(sent.each)
        self.payload = self._payload(returned, up, encodings[-1], masks is not None)
        if masks is not None:
            more["trained"] = fl.federated_sum(apply(parts.trained, masks, sent.weight))
            like = self.steps.aggregated(self.first.params)
            metrics += self.payload.of_parts(masks, like)
        rest = [fl.federated_zip(more)] if more else []
        state, own = apply(
            self.server_step, state, values, aggregator, update, sums, *rest
        )
        return state, apply(_joined, own, *metrics), kept

    def _of_client(self, totals: Totals) -> Metrics:
        return {f"client_{k}": x for k, x in self.steps.metrics(totals).items()}

    def _payload(
        self, down: int, up: int, update: traffic.Encoding, is_masked: bool
    ) -> payloads.Payload:
        """Adds the weights and the update to the other bytes to and from one client."""
        shown, given = self.steps.shown, self.algorithm.update_bytes
        weights = self.steps.aggregated(self.first.params)
        gets_part = shown.gets_part and is_masked  # All of its mask may be local.
        whole, part = (None, weights) if gets_part else (weights, None)
        arrays = jax.tree.leaves((whole, self.steps.averaged(self.first.model_state)))
        down += self.algorithm.shared_bytes
        down += sum(x.size * x.dtype.itemsize for x in arrays)
        if given or not shown.sends_update:
            return payloads.Payload(down, up + (given or 0), part, None)
        if is_masked:
            return payloads.Payload(down, up, part, update)
        return payloads.Payload(down, up + update.size(), part, None)


def _no_values(_: jax.Array) -> dict[str, jax.Array]:
    return {}


def _message(state: State, frozen: PyTree, values: PyTree) -> Message:
    weights = Weights(state.params, state.model_state, frozen)
    return Message(state.round, weights, state.shared, dict(values))


def _joined(*metrics: Metrics) -> Metrics:
    return functools.reduce(aggregators.joined, map(dict, metrics))
