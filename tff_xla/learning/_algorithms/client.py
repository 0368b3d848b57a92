"""What a client's step gets, and what it returns. All of it is plain JAX."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from tff_xla.learning import _checks
from tff_xla.learning._algorithms import optimizers
from tff_xla.learning._algorithms.batching import Batching, Count
from tff_xla.learning._algorithms.values import look_up
from tff_xla.learning._federated import (
    Dataset,
    Metrics,
    PyTree,
    T,
    difference,
    promoted,
)
from tff_xla.learning._metrics import Formula, Measures, Totals
from tff_xla.learning._metrics.totals import Parts
from tff_xla.learning._models import loss_scaling, written_weights
from tff_xla.learning._models.model import Model, Weights

Adjust = Callable[[PyTree, PyTree, PyTree, jax.Array], PyTree]

# What is folded into a client's key. `Batching.reduce` splits off the streams 0 and 1.
_EVALUATION, _OPTIMIZER, _USER, _SECOND_PASS = 2, 3, 4, 5


class Report(NamedTuple):
    """What a client's step returns. Most start from that of `Client.train`.

    Attributes:
        update: A pytree like the weights. The aggregate of these is the gradient of
            the server's optimizer, so training reports the start minus the end.
            `None` stands for zeros.
        weight: That of the update in the aggregate; by default the number of examples
            that the client has.
        state: What the client keeps for its next round. `None` keeps what it had.
        extra: Any pytree. The server's step gets the sum of these over the clients.
        metrics: A dict of arrays of any shape. The round reports their means over the
            clients, weighted by `examples`. One that comes unchanged from `train` or
            `evaluate` is computed from the sums over all the clients' examples.
        examples: How many examples the metrics stand for; by default all the client's.
        model_state: Batch norm's statistics and the like; by default unchanged.
        params: The weights after training. This and the next two are not sent.
        steps: How many steps training took.
        optimizer_state: The last state of the client's optimizer.

    Examples:
        >>> def step(client):
        ...     report = client.train(optax.sgd(0.5))
        ...     return report._replace(update=report.update / report.steps)
        >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
        >>> process = learning.algorithm(model, step, batch_size=1)
        >>> float(process.next(process.initialize(), [[4.0, 4.0]])[0].params)
        1.5
    """

    update: PyTree = None
    weight: Any = None
    state: PyTree = None
    extra: PyTree = None
    metrics: Mapping[str, ArrayLike] = {}
    examples: Any = None
    model_state: PyTree = None
    params: PyTree = None
    steps: Any = None
    optimizer_state: PyTree = None


class Message(NamedTuple):
    """What the server sends to each client."""

    round: jax.Array
    weights: Weights
    shared: PyTree
    values: dict[str, jax.Array]


class Trainer:
    """What all the clients of a process share. It is made outside of any trace."""

    def __init__(self, model: Model, batching: Batching, trains: bool = True) -> None:
        self.model, self.batching = model, batching
        self.counted_by: set[str] = set()  # The values that are epochs or steps.
        self._measures = {trains: model._measures(training=trains)}

    def measures(self, training: bool) -> Measures:
        """Returns how the metrics of batches add up."""
        if training not in self._measures:
            self._measures[training] = self.model._measures(training)
        return self._measures[training]

    def evaluate(self, weights: Weights, data: Dataset, key: jax.Array) -> Totals:
        """Returns the sums of the metrics over a client's data."""
        measures, once = self.measures(False), Batching(self.batching.batch_size)

        def step(totals: Totals, batch: PyTree, key: jax.Array) -> Totals:
            forward = functools.partial(
                self.model._forward, weights, key=key, training=False
            )
            return totals.add(measures.run(forward, batch)[1][0])

        key = jax.random.fold_in(key, _EVALUATION)
        return once.reduce(data, key, measures.zero(), step)[0]


class Measured(NamedTuple):
    """Metrics that a client's step was given, and what they were computed from."""

    metrics: Metrics
    measures: Measures
    totals: Totals


class Client:
    """One client in one round, as `algorithm` gives it to the client's step.

    The step is traced once, like a function under `jax.jit`. So all of these are JAX
    arrays, and a choice that depends on them needs `jnp.where`.

    Attributes:
        params: The server's weights, with the client's own for those that are `local`.
        shared: The algorithm's state at the server.
        state: The algorithm's state at this client.
        values: A dict of the algorithm's `values`, with this client's own.
        round: How many rounds have run before this one.
        key: A PRNG key that nothing else uses.
        data: The sequence of its examples, with `reduce`, `map` and `length`.

    Examples:
        >>> def step(client):  # One step along the gradient of the first example.
        ...     def add(total, batch, key):
        ...         return total + client.gradient(client.params, batch, key)
        ...     return learning.Report(client.reduce(0.0, add, steps=1))
        >>> model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
        >>> process = learning.algorithm(model, step, batch_size=1, shuffle=False)
        >>> float(process.next(process.initialize(), [[4.0, 9.0]])[0].params)
        4.0
    """

    params: PyTree
    shared: PyTree
    state: PyTree
    values: dict[str, jax.Array]
    round: jax.Array
    key: jax.Array

    @classmethod
    def _of(
        cls,
        trainer: Trainer,
        message: Message,
        data: Dataset | None,
        key: jax.Array,
        state: PyTree,
    ) -> "Client":
        self = cls()
        self._trainer, self._model, self._data = trainer, trainer.model, data
        self.round, self._weights, self.shared, self.values = message
        self.params, self.state = message.weights.params, state
        self._key, self.key, self._passes = key, jax.random.fold_in(key, _USER), 0
        self._measured = []
        return self

    _model: Model
    _trainer: Trainer
    _data: Dataset | None
    _weights: Weights
    _key: jax.Array
    _passes: int
    _measured: list[Measured]

    @property
    def data(self) -> Dataset:
        """The sequence of its examples, or of its batches if `batch_size` is `None`."""
        if self._data is None:
            raise ValueError(
                "`personalize` reads the client's data, so call the evaluation with "
                "`train=`: the clients' training data."
            )
        return self._data

    def loss(
        self, params: PyTree, batch: PyTree, key: jax.Array | None = None
    ) -> jax.Array:
        """Computes the model's loss in training mode.

        Args:
            params: The weights.
            batch: Examples, stacked on a first axis.
            key: For dropout and the like; by default `client.key`.

        Returns:
            The mean loss over the batch. The model's state stays as it is.
        """
        weights = self._weights._replace(params=params)
        return self._model._forward(
            weights, batch, self.key if key is None else key, True
        )[0]

    def gradient(
        self, params: PyTree, batch: PyTree, key: jax.Array | None = None
    ) -> PyTree:
        """Differentiates `loss`.

        Args:
            params: The weights.
            batch: Examples, stacked on a first axis.
            key: For dropout and the like; by default `client.key`.

        Returns:
            The gradient, a pytree like `params`.
        """
        weights = self._weights._replace(params=params)
        key = self.key if key is None else key
        return _gradient(self._model, weights, batch, key)[0]

    def train(
        self,
        optimizer: optimizers.OptimizerLike,
        *,
        adjust: Adjust | None = None,
        start: PyTree = None,
        epochs: Count | None = None,
        steps: Count | None = None,
        data: Dataset | None = None,
    ) -> Report:
        """Trains the model on the client's data.

        Args:
            optimizer: As the `client_optimizer` of `fed_avg`.
            adjust: `adjust(grads, params, batch, key)` returns what the optimizer gets
                in each step, in place of the gradient `grads`.
            start: The first weights, or a `Report` to go on from; by default `params`.
            epochs: In place of the algorithm's own. It may be a JAX integer.
            steps: Likewise.
            data: A sequence to train on, such as `client.data.map(fn)`.

        Returns:
            A `Report`, whose update is `client.params` minus the trained weights.
        """
        tx = optimizers.made("client_optimizer", optimizer, self.values, self.round)
        measures = self._trainer.measures(training=True)

        def step(carry: PyTree, batch: PyTree, key: jax.Array) -> PyTree:
            params, state, opt_state, totals = carry
            weights = Weights(params, state, self._weights.frozen)
            if optimizers.takes_examples(opt_state):
                grads, own = _example_gradients(self._trainer, weights, batch, key)
                params = written_weights.without_data(
                    self._model, params, state, "DP-SGD"
                )
                objective = None  # The loss would reach the weights without noise.
            else:
                grads, value, own, (params, state, _) = _gradient(
                    self._model, weights, batch, key, measures
                )
                objective = _objective(self._model, weights, batch, key, value, grads)
            if adjust is not None:
                grads = _checks.conformed(
                    "what `adjust` returns", adjust(grads, params, batch, key), grads
                )
            delta, opt_state = optimizers.update(
                tx, grads, opt_state, params, objective
            )
            params = self._model._constrained(optax.apply_updates(params, delta))
            return params, state, opt_state, totals.add(own)

        first, state, _ = self._start(start)
        data, key = self.data if data is None else data, self._next_key()
        salt = jax.random.fold_in(key, _OPTIMIZER)
        opt_state = optimizers.start(tx, first, salt, self.key)
        initial = first, state, opt_state, measures.zero()
        batching = self._passes_of(epochs, steps)
        (last, state, opt_state, totals), taken = batching.reduce(
            data, key, initial, step
        )
        if batching.steps is None:
            size = totals.examples // jnp.maximum(jnp.int32(batching.epochs), 1)
        else:
            size = jnp.where(taken > 0, batching.size(data), 0)
        report = self._report(difference(self.params, last), size, state, totals)
        return report._replace(params=last, steps=taken, optimizer_state=opt_state)

    def full_gradient(self, params: PyTree = None) -> Report:
        """Differentiates the mean loss over all of the client's data, batch by batch.

        Args:
            params: The weights; by default `client.params`.

        Returns:
            A `Report`, whose update is the gradient.
        """
        measures, weights = self._trainer.measures(training=True), self._start(params)

        def step(carry: PyTree, batch: PyTree, key: jax.Array) -> PyTree:
            total, state, totals = carry
            current = weights._replace(state=state)
            grads, _, own, after = _gradient(self._model, current, batch, key, measures)
            size = own.examples.astype(float)
            total = jax.tree.map(lambda t, g: t + g * size, total, promoted(grads))
            return total, after.state, totals.add(own)

        zeros = jax.tree.map(jnp.zeros_like, promoted(weights.params))
        start = zeros, weights.state, measures.zero()
        once = Batching(self._trainer.batching.batch_size)
        total, state, totals = once.reduce(self.data, self._next_key(), start, step)[0]
        size = jnp.maximum(totals.examples, 1).astype(float)
        update = jax.tree.map(lambda t: t / size, total)
        return self._report(update, totals.examples, state, totals)

    def evaluate(self, params: PyTree = None) -> Metrics:
        """Measures weights on all of the client's data, in evaluation mode.

        Args:
            params: The weights, or a `Report`; by default `client.params`.

        Returns:
            A dict of the `loss` and the model's metrics, and `examples`.
        """
        totals = self._trainer.evaluate(self._start(params), self.data, self._key)
        return self._metrics(totals, training=False)

    def reduce(
        self,
        initial: T,
        step: Callable[[T, PyTree, jax.Array], T],
        *,
        epochs: Count | None = None,
        steps: Count | None = None,
    ) -> T:
        """Goes through the batches as `train` does, for local training of your own.

        Args:
            initial: The first carry, a pytree of arrays.
            step: `step(carry, batch, key)` returns the next carry.
            epochs: In place of the algorithm's own. It may be a JAX integer.
            steps: Likewise.

        Returns:
            The last carry.
        """
        batching = self._passes_of(epochs, steps)
        return batching.reduce(self.data, self._next_key(), initial, step)[0]

    def _report(
        self, update: PyTree, size: jax.Array, state: PyTree, totals: Totals
    ) -> Report:
        metrics = self._metrics(totals, training=True)
        examples = metrics.pop("examples")
        return Report(update, size.astype(float), None, None, metrics, examples, state)

    def _metrics(self, totals: Totals, training: bool) -> Metrics:
        measures = self._trainer.measures(training)
        metrics = {k: x.astype(float) for k, x in measures.values(totals).items()}
        metrics["examples"] = totals.examples.astype(jnp.int32)
        self._measured.append(Measured(metrics, measures, totals))
        return dict(metrics)

    def _counted(self, examples: Any) -> Measured | None:
        """Returns where a count is from, if it is one that the step was given."""
        known = (x for x in self._measured if x.metrics["examples"] is examples)
        return next(known, None)

    def _origin(self, metric: Any, examples: Any) -> tuple[Formula, Parts] | None:
        """Returns what a reported metric was computed from, if it is the model's."""
        for metrics, measures, totals in self._measured:
            for name, formula in measures.formulas.items():
                # A step that reports its own `examples` chooses the weights of means.
                reweighted = formula.is_mean and metrics["examples"] is not examples
                if metrics[name] is metric and not reweighted:
                    return formula, totals.parts(name)
        return None

    def _start(self, start: PyTree) -> Weights:
        weights = self._weights
        if isinstance(start, Report):
            if start.params is None:
                raise ValueError("This `Report` has no `params`; that of `train` has.")
            state = weights.state if start.model_state is None else start.model_state
            return weights._replace(params=start.params, state=state)
        if start is None:
            return weights
        return weights._replace(
            params=_checks.conformed("the weights", start, weights.params)
        )

    def _passes_of(self, epochs: Count | None, steps: Count | None) -> Batching:
        own = self._trainer.batching
        if epochs is None and steps is None:
            epochs, steps = own.epochs, own.steps
        for count in epochs, steps:
            if isinstance(count, str):
                self._trainer.counted_by.add(count)
            elif isinstance(count, jax.Array) and count.dtype.kind == "f":
                raise TypeError("`epochs` and `steps` are integers; round this one.")
        epochs, steps = (look_up(x, self.values) for x in (epochs, steps))
        return dataclasses.replace(
            own, epochs=1 if epochs is None else epochs, steps=steps
        )

    def _next_key(self) -> jax.Array:
        self._passes += 1
        if self._passes == 1:
            return self._key
        return jax.random.fold_in(self._key, _SECOND_PASS + self._passes - 2)


def _gradient(
    model: Model,
    weights: Weights,
    batch: PyTree,
    key: jax.Array,
    measures: Measures | None = None,
) -> tuple[PyTree, jax.Array, Any, Weights]:
    """Returns the gradient, the loss, any `Totals`, and the new weights."""

    def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
        at = weights._replace(params=params)
        forward = functools.partial(model._forward, at, key=key, training=True)
        return measures.run(forward, batch) if measures else forward(batch)

    if model._scales_loss:
        (value, rest), grads = loss_scaling.value_and_grad(loss, weights.params)
    else:
        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(weights.params)
    grads = jax.tree.map(jnp.conj, grads)  # Complex weights descend along this.
    return grads, value, rest[0], rest[1]


def _objective(
    model: Model,
    weights: Weights,
    batch: PyTree,
    key: jax.Array,
    value: jax.Array,
    grads: PyTree,
) -> optimizers.Objective:
    """Returns the loss on a batch, with the same dropout at any other weights."""

    def value_fn(params: PyTree) -> jax.Array:
        return model._forward(weights._replace(params=params), batch, key, True)[0]

    def grad_fn(params: PyTree, _: jax.Array) -> PyTree:
        return _gradient(model, weights._replace(params=params), batch, key)[0]

    return optimizers.Objective(value, grads, value_fn, grad_fn)


def _example_gradients(
    trainer: Trainer, weights: Weights, batch: PyTree, key: jax.Array
) -> tuple[PyTree, Totals]:
    """Returns the gradient of each example, as a batch of one, and the metrics."""
    if jax.tree.leaves(weights.state):
        raise ValueError(
            "`client_optimizer` takes a gradient for each example, so the model "
            "can have no state. Use group norm or layer norm for batch norm."
        )

    def one(example: PyTree, place: jax.Array) -> tuple[PyTree, Totals]:
        alone = jax.tree.map(lambda x: x[None], example)
        own_key, measures = jax.random.fold_in(key, place), trainer.measures(True)
        grads, _, totals, _ = _gradient(
            trainer.model, weights, alone, own_key, measures
        )
        return grads, totals

    grads, totals = jax.vmap(one)(batch, jnp.arange(jax.tree.leaves(batch)[0].shape[0]))
    return grads, totals.unstacked()
