"""Keras's metric objects, whose variables are sums over the examples that they saw."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from tff_xla.learning._federated import PyTree


def scope(pairs: list[tuple[Any, jax.Array]]) -> Any:
    """Returns a `keras.StatelessScope` in which each metric starts from no examples."""
    import keras

    class Scope(keras.StatelessScope):
        def get_current_value(self, variable: Any) -> Any:
            value = super().get_current_value(variable)
            if value is None and variable.aggregation == "sum":
                return jnp.zeros(variable.shape, variable.dtype)
            return value

    return Scope(pairs, collect_losses=True)


def beside(loss: Callable[..., Any], metrics: Iterable[Any]) -> Callable[..., Any]:
    """Adds metrics to a loss of the network and a batch `(x, y)` or `(x, y, weights)`.

    As with `metrics` in `keras.Model.compile`, the weights apply to the loss alone.
    """
    import keras

    if not (metrics := list(metrics)):
        return loss
    if not all(isinstance(metric, keras.metrics.Metric) for metric in metrics):
        raise TypeError(
            "`metrics` must be objects such as `keras.metrics.BinaryAccuracy()`, got "
            f"{metrics}."
        )
    if len(named := {metric.name: metric for metric in metrics}) < len(metrics):
        raise ValueError("Two of the `metrics` have one name. Give each its own.")

    def measured(net: Callable[..., PyTree], batch: PyTree) -> Any:
        outputs: list[jax.Array] = []

        def once(x: PyTree) -> PyTree:
            result = net(x)
            outputs.extend(jax.tree.leaves(result))
            return result

        value = loss(once, batch)
        results: dict[str, jax.Array] = {}
        if len(outputs) != 1:
            raise ValueError(
                "`metrics` are for a model with one output. For others, pass a "
                "function `loss(model, batch)` that calls them."
            )
        for name, metric in named.items():
            metric.reset_state()  # Only in the scope. Its own start may not be zeros.
            result = metric(jax.tree.leaves(batch[1])[0], outputs[0])
            results |= result if isinstance(result, dict) else {name: result}
        return value, results

    return measured
