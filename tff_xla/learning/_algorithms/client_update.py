"""What a client gets, does and returns in a round. All of it is plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tff_xla.learning import _checks
from tff_xla.learning._algorithms import optimizers
from tff_xla.learning._federated import Dataset, Metrics, PyTree, T
from tff_xla.learning._models import metric_axes
from tff_xla.learning._models.model import Model, Weights

Settings = dict[str, str | float | None]


class Totals(NamedTuple):
    """Sums of metrics over examples, which add up over batches and over clients."""

    examples: jax.Array
    sums: Metrics

    @classmethod
    def zero(cls, layouts: dict[str, metric_axes.Layout]) -> "Totals":
        sums = {k: jnp.zeros(metric_axes.reported_shape(x)) for k, x in layouts.items()}
        return cls(jnp.int32(0), sums)

    def add(self, means: Metrics, size: jax.Array) -> "Totals":
        """Adds the metrics of a batch of `size` examples."""
        sums = {name: x + means[name] * size for name, x in self.sums.items()}
        return Totals(self.examples + size, sums)

    def means(self) -> Metrics:
        """Returns the metrics, which are NaN if there were no examples."""
        count = jnp.maximum(self.examples, 1)  # Keeps derivatives finite.
        means = {
            name: jnp.where(self.examples > 0, x / count, jnp.nan)
            for name, x in self.sums.items()
        }
        return means | {"examples": self.examples}


class BroadcastMessage(NamedTuple):
    """What the server sends to each client."""

    round: jax.Array  # From 0 on.
    weights: Weights
    shared: PyTree  # The algorithm's state at the server.


class ClientOutput(NamedTuple):
    """What one client returns after local training."""

    update: PyTree  # The server's optimizer takes the aggregate of these as a gradient.
    weight: jax.Array  # That of the update in the aggregate; 0 without data.
    model_state: PyTree
    totals: Totals
    shared: PyTree = None  # The sum of these is added to the server's `shared`.
    client_state: PyTree = None  # The client keeps it for its next round.


# It takes the message, the client's data, a PRNG key and the client's state.
ClientUpdate = Callable[[BroadcastMessage, Dataset, jax.Array, PyTree], ClientOutput]


class Algorithm(NamedTuple):
    """What sets one process apart from another."""

    client_update: ClientUpdate
    settings: Settings  # A run resumes from a checkpoint only with the same ones.
    shared: PyTree = None  # The first state at the server,
    client_state: PyTree = None  # and that at each client.


@dataclasses.dataclass
class Batching:
    """How a client goes through its data."""

    batch_size: int | None  # `None` if the data are batches already.
    epochs: int = 1
    shuffle: bool = False

    def __post_init__(self) -> None:
        self.epochs = _checks.count("epochs", self.epochs)
        if self.batch_size is not None:
            self.batch_size = _checks.count("batch_size", self.batch_size)

    def settings(self, algorithm: str, **more: float) -> Settings:
        """Returns the settings of an algorithm that batches so."""
        return {"algorithm": algorithm, **dataclasses.asdict(self), **more}

    def reduce(
        self, data: Dataset, key: jax.Array, initial: T, step: Callable[..., T]
    ) -> tuple[T, jax.Array]:
        """Folds `step(carry, batch, key)` over the batches, and counts the steps."""
        order_key, step_key = jax.random.split(key)

        def counted(both: tuple[T, jax.Array], batch: PyTree) -> tuple[T, jax.Array]:
            carry, steps = both
            # An empty batch is traced on its own, so a symbolic size is never 0.
            rows = jax.tree.leaves(batch)[0].shape[0]
            if not jax.export.is_symbolic_dim(rows) and rows == 0:
                return both
            return step(carry, batch, jax.random.fold_in(step_key, steps)), steps + 1

        def epoch(number: int, both: tuple[T, jax.Array]) -> tuple[T, jax.Array]:
            batches = data
            if self.shuffle:
                batches = batches.shuffle(jax.random.fold_in(order_key, number))
            if self.batch_size is not None:
                batches = batches.batch(self.batch_size)
            return batches.reduce(both, counted)

        start = initial, jnp.int32(0)
        if self.epochs == 1:
            return epoch(0, start)
        return jax.lax.fori_loop(0, self.epochs, epoch, start)


def local_training(
    model: Model, client_optimizer: optimizers.ClientOptimizer, batching: Batching
) -> Callable[..., tuple[ClientOutput, PyTree]]:
    """Returns a function that trains the server's weights on one client's data.

    Its optimizer follows `adjust(grads, params)` in place of the gradient. It returns
    the client's output and, with `keep_mean`, the mean of the unadjusted gradients.
    """
    layouts = model._metric_layouts(training=True)
    schedule = optimizers.for_clients(client_optimizer)

    def example_gradients(weights: Weights, batch: PyTree, key: jax.Array) -> PyTree:
        """Returns the gradient and the metrics of each example, as a batch of one."""
        if jax.tree.leaves(weights.state):
            raise ValueError(
                "`client_optimizer` takes a gradient for each example, so the model "
                "can have no state. Use group norm or layer norm for batch norm."
            )

        def one(example: PyTree, place: jax.Array) -> tuple[PyTree, Metrics]:
            alone = jax.tree.map(lambda x: x[None], example)
            example_key = jax.random.fold_in(key, place)
            grads, (metrics, _) = gradient(model, weights, alone, example_key)
            return grads, metric_axes.means(metrics, layouts)

        return jax.vmap(one)(batch, jnp.arange(jax.tree.leaves(batch)[0].shape[0]))

    def train(
        message: BroadcastMessage,
        data: Dataset,
        key: jax.Array,
        adjust: Callable[[PyTree, PyTree], PyTree] = lambda grads, params: grads,
        keep_mean: bool = False,
    ) -> tuple[ClientOutput, PyTree]:
        optimizer = schedule(message.round)
        first, state, frozen = message.weights

        def step(carry: PyTree, batch: PyTree, key: jax.Array) -> PyTree:
            params, state, opt_state, totals, total = carry
            weights = Weights(params, state, frozen)
            if optimizers.takes_examples(opt_state):
                given, metrics = example_gradients(weights, batch, key)
                grads, metrics = jax.tree.map(lambda x: x.mean(0), (given, metrics))
            else:
                grads, (metrics, state) = gradient(model, weights, batch, key)
                given, metrics = grads, metric_axes.means(metrics, layouts)
            given = adjust(given, params)
            delta, opt_state = optimizer.update(given, opt_state, params)
            total = jax.tree.map(jnp.add, total, grads) if keep_mean else None
            totals = totals.add(metrics, size_of(batch))
            return optax.apply_updates(params, delta), state, opt_state, totals, total

        total = jax.tree.map(jnp.zeros_like, promoted(first)) if keep_mean else None
        # `reduce` splits the key into the streams 0 and 1, and evaluation takes 2.
        opt_state = optimizers.start(optimizer, first, jax.random.fold_in(key, 3))
        start = first, state, opt_state, Totals.zero(layouts), total
        (last, state, _, totals, total), steps = batching.reduce(data, key, start, step)
        weight = (totals.examples // batching.epochs).astype(float)
        mean = jax.tree.map(lambda x: x / jnp.maximum(steps, 1), total)
        return ClientOutput(difference(first, last), weight, state, totals), mean

    return train


def gradient(model: Model, weights: Weights, batch: PyTree, key: jax.Array) -> PyTree:
    """Returns the gradient, with the unreduced metrics and the new state beside it."""

    def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
        return model._forward(weights._replace(params=params), batch, key, True)

    grads, rest = jax.grad(loss, has_aux=True)(weights.params)
    return jax.tree.map(jnp.conj, grads), rest  # Complex weights descend along this.


def size_of(batch: PyTree) -> jax.Array:
    """Returns the number of examples in a batch, which may be short."""
    return jnp.asarray(jax.tree.leaves(batch)[0].shape[0], np.int32)


def promoted(tree: PyTree) -> PyTree:
    """Returns the arrays as floats of at least 32 bits, which sums need."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), tree)


def difference(a: PyTree, b: PyTree) -> PyTree:
    """Returns `a - b` for pytrees, in floats of at least 32 bits."""
    return jax.tree.map(jnp.subtract, promoted(a), promoted(b))
