"""The server's end of a round: the algorithm's step, and then the optimizer's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators
from tff_xla.learning._algorithms import optimizers, parts, precision
from tff_xla.learning._algorithms.optimizers import Objective, Optimizer, OptimizerLike
from tff_xla.learning._algorithms.stacks import Stacks
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._algorithms.steps import Algorithm, Steps
from tff_xla.learning._algorithms.values import named_by
from tff_xla.learning._federated import Metrics, PyTree, holds
from tff_xla.learning._models import local_weights, written_weights
from tff_xla.learning._models.model import Model

_INJECTED = optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState


class Decided(NamedTuple):
    """What an algorithm's step returns."""

    update: PyTree
    shared: PyTree
    metrics: Metrics
    states: PyTree


class Server:
    """Runs an algorithm's step at the server, and checks what it returns."""

    def __init__(
        self, model: Model, algorithm: Algorithm, steps: Steps, optimizer: OptimizerLike
    ) -> None:
        self._model, self._algorithm, self._steps = model, algorithm, steps
        self._optimizer, self.stacks = _fixed(optimizer), Stacks(algorithm)
        params = jax.eval_shape(precision.widened, steps.aggregated(model.params))
        first = self._optimizer(algorithm.values.common, jnp.int32(0))
        state = jax.eval_shape(first.init, params)
        if optimizers.takes_examples(state):
            raise ValueError(
                "`server_optimizer` needs a gradient for each example, as "
                "`optax.contrib.dpsgd` does, but the server has only their aggregate. "
                "Make it the client optimizer, or use "
                "`aggregator=learning.private_mean(...)`."
            )
        self.reads_loss = False
        try:
            jax.eval_shape(first.update, params, state, params, None)
        except (TypeError, ValueError):  # If the loss does not mend it, this raises.
            jax.eval_shape(
                lambda w, own: first.update(w, own, w, _objective(jnp.zeros(()), w)),
                params,
                state,
            )
            self.reads_loss = True

    def start(self, params: PyTree, values: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the optimizer's first state, and the first `State.remainder`."""
        wide = precision.widened(params)
        first = self._optimizer(values, jnp.int32(0)).init(wide)
        return first, precision.remainder(wide, params)

    def decide(
        self,
        state: State,
        values: PyTree,
        update: PyTree,
        extra: PyTree,
        stacks: PyTree,
    ) -> Decided:
        """Runs the algorithm's own step. `stacks` has what it takes of each client."""
        step: Any = self._algorithm.server_step
        result = self.stacks.call(state, update, extra, named_by(step, values) | stacks)
        if type(result) is not tuple or not 2 <= len(result) <= 4:
            raise TypeError(
                "A `server_step` returns `(update, shared)`. A dict of metrics may "
                "follow, and then the clients' new states."
            )
        if len(result) > 2 and not isinstance(result[2], Mapping):
            raise TypeError(
                "The third result of a `server_step` is a dict of metrics. For the "
                "clients' new states, return `(update, shared, {}, states)`."
            )
        return Decided(
            _checks.conformed("the server's update", result[0], update),
            _checks.conformed("the new `shared`", result[1], state.shared),
            dict(*result[2:3]),
            self.stacks.checked(result[3] if len(result) > 3 else None, stacks),
        )

    def step(
        self,
        state: State,
        values: PyTree,
        aggregator: PyTree,
        update: PyTree,
        sums: PyTree,
        more: Mapping[str, PyTree] = {},
    ) -> tuple[State, Metrics]:
        """Returns the next state. `sums` are those of the clients' `summands`.

        `more` may have the new `shared`, if the algorithm's step has run already, and
        the number of clients that have `trained` each coordinate.
        """
        totals, extra, changes, weight = sums
        shared, metrics = state.shared, self._steps.metrics(totals)
        if "shared" in more:
            shared = more["shared"]
        elif self._algorithm.server_step:
            update, shared, own, _ = self.decide(state, values, update, extra, {})
            metrics = aggregators.joined(metrics, own)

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
        moved = self._moved(state, values, update, metrics, more.get("trained"))
        model_state = jax.tree.map(
            averaged, self._steps.averaged(state.model_state), changes
        )
        new = moved._replace(
            round=state.round + 1,
            model_state=local_weights.restored(state.model_state, model_state),
            aggregator=aggregator,
            shared=shared,
        )
        return new, metrics

    def _moved(
        self,
        state: State,
        values: PyTree,
        update: PyTree,
        metrics: Metrics,
        trained: PyTree,
    ) -> State:
        """Returns the state after the optimizer's step, which is taken in 32 bits."""
        stored = self._steps.aggregated(state.params)
        params = precision.widened(stored, state.remainder)
        grads = jax.tree.map(lambda g, w: g.astype(w.dtype), update, params)
        objective = None
        if self.reads_loss and "loss" in metrics:
            objective = _objective(metrics["loss"], grads)
        delta, optimizer = self._optimizer(values, state.round).update(
            grads, state.optimizer, params, objective
        )
        new = optax.apply_updates(params, delta)
        if trained is not None:  # The algorithm's step may have changed others too.
            moves = jax.tree.map(lambda n, g: (n > 0) | (g != 0), trained, grads)
            new = parts.held(moves, new, params)
            optimizer = parts.held(moves, optimizer, state.optimizer)
        whole = local_weights.restored(state.params, new)
        new = self._steps.aggregated(self._model._constrained(whole))
        if objective is not None:  # A round without examples has no loss to read.
            new, optimizer = optax.tree.where(
                metrics["examples"] > 0, (new, optimizer), (params, state.optimizer)
            )
        rounded = jax.tree.map(precision.rounded, new, stored)
        return state._replace(
            params=local_weights.restored(state.params, rounded),
            optimizer=optimizer,
            remainder=precision.remainder(new, rounded),
        )


def _objective(loss: jax.Array, grads: PyTree) -> Objective:
    return Objective(loss, grads, _no_data, _no_data)


def _no_data(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "`server_optimizer` evaluates the loss at other weights, as a line search "
        "does, but the server has no data. Make it the client optimizer, or turn that "
        "off, as in `optax.lbfgs(rate, linesearch=None)`."
    )


class _Stepper(NamedTuple):
    """An optimizer whose `update` also takes an `Objective`, or `None`."""

    init: Callable[[PyTree], PyTree]
    update: Callable[[PyTree, PyTree, PyTree, Objective | None], tuple[PyTree, PyTree]]


def _fixed(given: OptimizerLike) -> Callable[[Mapping[str, Any], jax.Array], _Stepper]:
    """Returns a function of the values and the round, with Python variables fixed."""
    made = functools.partial(optimizers.made, "server_optimizer")
    if callable(given):
        make = tff_xla.capture(given)
        return lambda values, round: _with_own_hyperparams(made(make, values, round))
    optimizer = made(given, {}, jnp.int32(0))
    update = functools.partial(optimizers.update, optimizer)
    fixed = _Stepper(tff_xla.capture(optimizer.init), tff_xla.capture(update))
    return lambda values, round: fixed


def _with_own_hyperparams(optimizer: Optimizer) -> _Stepper:
    """`inject_hyperparams` would keep the first round's, which its state holds."""

    def injects(node: PyTree) -> bool:
        return isinstance(node, _INJECTED)

    def renewed(old: PyTree, new: PyTree) -> PyTree:
        if not injects(old):
            return old
        inner = jax.tree.map(renewed, old.inner_state, new.inner_state, is_leaf=injects)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    def update(
        grads: PyTree, state: PyTree, params: PyTree, loss: Objective | None
    ) -> PyTree:
        if holds(state, _INJECTED):
            state = jax.tree.map(
                renewed, state, optimizer.init(params), is_leaf=injects
            )
        return optimizers.update(optimizer, grads, state, params, loss)

    return _Stepper(optimizer.init, update)
