"""The server's end of a round: the algorithm's step, and then the optimizer's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators
from tff_xla.learning._algorithms import local_weights, optimizers
from tff_xla.learning._algorithms.optimizers import Optimizer, OptimizerLike
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._algorithms.steps import Algorithm, Steps
from tff_xla.learning._algorithms.values import named_by
from tff_xla.learning._federated import Metrics, PyTree, holds
from tff_xla.learning._models import written_weights
from tff_xla.learning._models.model import Model

_INJECTED = optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState


class Server:
    """Runs an algorithm's step at the server, and checks what it returns."""

    def __init__(
        self, model: Model, algorithm: Algorithm, steps: Steps, optimizer: OptimizerLike
    ) -> None:
        self._model, self._algorithm, self._steps = model, algorithm, steps
        self.optimizer = _fixed(
            optimizer, algorithm.values.common, steps.aggregated(model.params)
        )

    def step(
        self,
        state: State,
        values: PyTree,
        aggregator: PyTree,
        update: PyTree,
        sums: PyTree,
    ) -> tuple[State, Metrics]:
        """Returns the next state. `sums` are those of the clients' `summands`."""
        totals, extra, changes, weight = sums
        shared, metrics = state.shared, self._steps.metrics(totals)
        if step := self._algorithm.server_step:
            result = step(state, update, extra, **named_by(step, values))
            if type(result) is not tuple or len(result) not in (2, 3):
                raise TypeError(
                    "A `server_step` returns `(update, shared)`, or those and a dict "
                    "of metrics."
                )
            update = _checks.conformed("the server's update", result[0], update)
            shared = _checks.conformed("the new `shared`", result[1], shared)
            metrics = aggregators.joined(metrics, dict(*result[2:]))

        def averaged(old: jax.Array, change: jax.Array) -> jax.Array:
            change = change / jnp.where(weight > 0, weight, 1)
            if old.dtype == bool:
                return old + change > 0.5
            if jnp.issubdtype(old.dtype, jnp.integer):
                change = jnp.round(change).astype(old.dtype)
            return (old + change).astype(old.dtype)

        if self._algorithm.sends_gradients:
            written = written_weights.without_data(
                self._model, state.params, state.model_state, "`fed_sgd`"
            )
            state = state._replace(params=written)
        params = self._steps.aggregated(state.params)
        grads = jax.tree.map(lambda g, w: g.astype(w.dtype), update, params)
        delta, optimizer = self.optimizer(values, state.round).update(
            grads, state.optimizer, params
        )
        model_state = jax.tree.map(
            averaged, self._steps.averaged(state.model_state), changes
        )
        new = state._replace(
            round=state.round + 1,
            params=local_weights.restored(
                state.params, optax.apply_updates(params, delta)
            ),
            model_state=local_weights.restored(state.model_state, model_state),
            optimizer=optimizer,
            aggregator=aggregator,
            shared=shared,
        )
        return new, metrics


def _fixed(
    given: OptimizerLike, values: Mapping[str, Any], params: PyTree
) -> Callable[[Mapping[str, Any], jax.Array], Optimizer]:
    """Returns a function of the values and the round, with Python variables fixed."""
    optimizer = optimizers.made("server_optimizer", given, values, jnp.int32(0))
    if optimizers.takes_examples(jax.eval_shape(optimizer.init, params)):
        raise ValueError(
            "`server_optimizer` needs a gradient for each example, as `optax.contrib."
            "dpsgd` does, but the server has only their aggregate. Make it the client "
            "optimizer, or use `aggregator=learning.private_mean(...)`."
        )
    if callable(given):
        make = functools.partial(
            optimizers.made, "server_optimizer", tff_xla.capture(given)
        )
        return lambda values, round: _with_own_hyperparams(make(values, round))
    fixed = optax.GradientTransformation(
        tff_xla.capture(given.init), tff_xla.capture(given.update)
    )
    return lambda values, round: fixed


def _with_own_hyperparams(optimizer: Optimizer) -> Optimizer:
    """`inject_hyperparams` would keep the first round's, which its state holds."""

    def injects(node: PyTree) -> bool:
        return isinstance(node, _INJECTED)

    def renewed(old: PyTree, new: PyTree) -> PyTree:
        if not injects(old):
            return old
        inner = jax.tree.map(renewed, old.inner_state, new.inner_state, is_leaf=injects)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    def update(grads: PyTree, state: PyTree, params: PyTree) -> PyTree:
        if holds(state, _INJECTED):
            state = jax.tree.map(
                renewed, state, optimizer.init(params), is_leaf=injects
            )
        return optimizer.update(grads, state, params)

    return optax.GradientTransformation(optimizer.init, update)
