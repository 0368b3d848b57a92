"""`Model`: a loss, the weights that it starts from, and the type of its data."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning._data import splits
from tff_xla.learning._models import equinox_state, finiteness, metric_axes
from tff_xla.learning._models.metric_axes import Metrics


class Weights(NamedTuple):
    """All that a loss reads."""

    params: Any
    state: Any
    frozen: Any


class Model:
    """What the algorithms train.

    Args:
        loss: `loss(params, batch)` returns the loss, or `(loss, metrics)` with a dict
            of metrics. Each is a mean over the batch, or has a row for each example. A
            metric keeps its other axes, unless they vary or it has the loss's shape.
            The loss also gets those of `key`, `training`, `state` and `frozen` that it
            has parameters for. With `state` it returns `(loss, metrics, new_state)`.
            It sees its Python variables as they are when the model is made.
        params: The initial weights to train, a pytree.
        batch: Any batch, or all the data. Only the dtypes and the shapes after the
            first axis matter. An `fl.TensorType` can stand for an array.
        state: What the loss updates itself, such as batch norm's statistics.
        frozen: Weights that stay as they are. They are no part of a process's state.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Any,
        batch: Any,
        *,
        state: Any = None,
        frozen: Any = None,
    ) -> None:
        for name, value in {"state": state, "frozen": frozen}.items():
            if value is not None and name not in inspect.signature(loss).parameters:
                raise TypeError(f"The model has `{name}`, so its loss must take it.")
        self._loss = tff_xla.capture(loss)
        self.params, self.state = jax.tree.map(jnp.array, (params, state))
        self.frozen = jax.tree.map(jnp.asarray, frozen)
        parts, tree = splits.columns(batch)
        self._batch = tree.unflatten(map(_tensor_type, parts))

    def _data_type(self, batched: bool) -> fl.Type:
        """Returns the type of a client's batches, or of its single examples."""

        def element(spec: fl.TensorType) -> fl.TensorType:
            return fl.TensorType(spec.dtype, [None] * batched + [*spec.shape[1:]])

        return fl.SequenceType(tff_xla.type_of(jax.tree.map(element, self._batch)))

    def _data(self, batched: bool) -> finiteness.Data:
        return finiteness.Data(
            self._data_type(batched), jax.tree.structure(self._batch)
        )

    def _forward(
        self, weights: Weights, batch: Any, key: jax.Array, training: bool
    ) -> tuple[jax.Array, tuple[Metrics, Any]]:
        """Returns the loss, with the unreduced metrics and the new state beside it."""

        def run(state: Any, params: Any, frozen: Any, batch: Any, key: Any) -> Any:
            return self._call(Weights(params, state, frozen), batch, key, training)

        rest = weights.params, weights.frozen, batch, key
        if equinox_state.has_state(weights.state):
            return equinox_state.call(run, weights.state, self.state, *rest)
        return run(weights.state, *rest)

    def _call(self, weights: Weights, batch: Any, key: Any, training: bool) -> Any:
        params, state, frozen = weights
        # The loss may change its state in place, as Equinox does, so it gets a copy.
        given = jax.tree.map(lambda x: x, state)
        offered = {"key": key, "training": training, "state": given, "frozen": frozen}
        result = call(self._loss, params, batch, **offered)
        if state is not None:
            if not isinstance(result, tuple) or len(result) != 3:
                raise TypeError("A loss with `state` returns `(loss, metrics, state)`.")
            *rest, new = result
            result, state = tuple(rest), jax.tree.map(_like, state, new)
        loss, metrics = with_metrics(result)
        metrics = {name: _floats(x) for name, x in {"loss": loss, **metrics}.items()}
        return jnp.mean(metrics["loss"]), (metrics, state)

    def _metric_layouts(self, training: bool) -> dict[str, metric_axes.Layout]:
        def trace(rows: int, varying: int) -> Metrics:
            def sample(spec: fl.TensorType) -> jax.ShapeDtypeStruct:
                rest = (varying if size is None else size for size in spec.shape[1:])
                return jax.ShapeDtypeStruct([rows, *rest], spec.dtype)

            _, (metrics, _) = jax.eval_shape(
                functools.partial(self._forward, training=training),
                Weights(self.params, self.state, self.frozen),
                jax.tree.map(sample, self._batch),
                jax.random.key(0, impl="threefry2x32"),
            )
            return metrics

        return metric_axes.layouts(trace)

    def _resident_frozen(self) -> Any:
        """Moves the frozen weights to the context's devices, so that no round does."""
        if jax.tree.leaves(self.frozen):
            everywhere = _probe()(np.int32(0)).sharding
            self.frozen = jax.tree.map(lambda x: _placed(x, everywhere), self.frozen)
        return self.frozen


def call(fn: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """Calls `fn` with those of the `offered` keywords that it names."""
    named = list(inspect.signature(fn).parameters)[len(args) :]
    return fn(*args, **{name: offered[name] for name in named if name in offered})


def with_metrics(result: Any) -> tuple[Any, Metrics]:
    """Returns the loss and the metrics in what a user's loss returned."""
    if not isinstance(result, tuple):
        return result, {}
    if len(result) != 2 or not isinstance(result[1], Mapping):
        raise TypeError("A loss returns an array, or that and a dict of metrics.")
    if taken := {"loss", "examples", "round"} & set(result[1]):
        raise ValueError(f"The metrics {sorted(taken)} are built in; use other names.")
    return result[0], dict(result[1])


def _floats(value: Any) -> jax.Array:
    return jnp.asarray(value).astype(float)


def _like(old: jax.Array, new: Any) -> jax.Array:
    return jnp.asarray(new, old.dtype)


def _tensor_type(column: Any) -> fl.TensorType:
    if not isinstance(column, fl.TensorType | jax.ShapeDtypeStruct | jax.Array):
        try:
            column = np.asarray(column)
        except ValueError as error:
            raise ValueError(
                "A list in `batch` is one column, whose rows need one shape. Put "
                "several columns in a tuple or a dict."
            ) from error
    if not column.shape or np.dtype(column.dtype).kind in "OSU":
        raise TypeError(
            "Each part of `batch` must be numbers with a row for each example, got "
            f"{column.dtype}{[*column.shape]}."
        )
    return fl.TensorType(jax.dtypes.canonicalize_dtype(column.dtype), column.shape)


@functools.cache
def _probe() -> Any:
    """Returns a computation whose result shows which devices the context has."""
    return tff_xla.computation(lambda x: x + 1, np.int32)


def _placed(array: jax.Array, everywhere: Any) -> jax.Array:
    same = array.sharding.device_set == everywhere.device_set
    if same and type(array.sharding) is type(everywhere):  # It may be sharded.
        return array
    return jax.device_put(array, everywhere)
