"""Models from Keras 3. Keras is optional, so it is imported only when used."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import tff_xla
from tff_xla.data import Masked
from tff_xla.learning._federated import PyTree
from tff_xla.learning._models.model import (
    Loss,
    LossResult,
    Model,
    batch_type,
    call,
    with_metrics,
)


def from_keras(model: Any, loss: Loss, batch: PyTree) -> Model:
    """Makes a `Model` of a Keras 3 model on the JAX backend, which is left as it is.

    Layers with `trainable=False` are frozen, batch norm's statistics are the model's
    state, and dropout gets fresh keys. The layers' own losses, such as those of
    regularizers, are added to the loss.

    Args:
        model: A model that has been built. Set `KERAS_BACKEND=jax` before importing
            Keras.
        loss: `loss(model, batch)`, as for `Model`. It gets a function that calls the
            model in training or in evaluation mode. It may also take `key` and
            `training`. For examples `(x, y)`, it can also be a `keras.losses.Loss`.
        batch: As for `Model`.

    Returns:
        A `Model` whose `params` are a list in the order of `model.trainable_variables`,
        and whose `state` is a dict by position in `model.non_trainable_variables`.

    Examples:
        >>> import keras
        >>> net = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
        >>> batch = np.ones((4, 3)), np.ones((4, 1))
        >>> model = learning.from_keras(net, keras.losses.MeanSquaredError(), batch)
        >>> [weights.shape for weights in model.params]
        [(3, 1), (1,)]
    """
    import keras

    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(
            f"Keras runs on {backend}. Set `os.environ['KERAS_BACKEND'] = 'jax'` "
            "before it is first imported."
        )
    if not model.built:
        raise ValueError(
            "The model has no weights yet. Call it on a batch, or build it."
        )
    user_loss = tff_xla.capture(
        _of_pairs(loss) if isinstance(loss, keras.losses.Loss) else loss
    )
    trained, others = (
        list(model.trainable_variables),
        list(model.non_trainable_variables),
    )
    if constrained := [x.path for x in trained if x.constraint is not None]:
        warnings.warn(
            f"The constraints of {constrained} are not applied, since Keras leaves "
            "that to its own optimizers. Chain a projection after the client's "
            "optimizer, such as `optax.keep_params_nonnegative()`.",
            stacklevel=2,
        )
    seeds = [x for x in others if x.name == "seed_generator_state"]
    stored = {
        str(i): x for i, x in enumerate(others) if x.name != "seed_generator_state"
    }

    def run(
        params: PyTree, rest: PyTree, batch: PyTree, key: jax.Array, training: bool
    ) -> tuple[Any, ...]:
        net_key, key = jax.random.split(key)
        bits = jax.random.bits(net_key, (len(seeds), 2), jnp.uint32)
        values = [*params, *map(rest.get, stored), *bits]
        pairs = list(zip([*trained, *stored.values(), *seeds], values, strict=True))
        with keras.StatelessScope(pairs, collect_losses=True) as scope:
            before = {name: scope.get_current_value(x) for name, x in stored.items()}

            def net(*args: Any, **kwargs: Any) -> Any:
                return model(*args, **{"training": training, **kwargs})

            value, metrics = with_metrics(
                call(user_loss, net, batch, key=key, training=training)
            )
            penalty = sum(map(jnp.sum, model.losses))
        if isinstance(value, Masked):
            value = value._replace(values=value.values + penalty)
        else:
            value = value + penalty
        after = {name: scope.get_current_value(x) for name, x in stored.items()}
        return value, metrics, {k: x for k, x in after.items() if x is not before[k]}

    def forward(
        params: PyTree,
        batch: PyTree,
        key: jax.Array,
        training: bool,
        state: PyTree,
        frozen: PyTree,
    ) -> LossResult:
        value, metrics, changed = run(params, state | frozen, batch, key, training)
        return value, metrics, {name: changed.get(name, x) for name, x in state.items()}

    params, rest = [x.value for x in trained], {k: x.value for k, x in stored.items()}
    sample = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            [2, *(8 if n is None else n for n in x.shape[1:])], x.dtype
        ),
        batch_type(batch),
    )
    # What a training step does not change is frozen, and so is never sent.
    changes = jax.eval_shape(
        lambda x: run(params, rest, x, jax.random.key(0), True)[2], sample
    )
    state = {name: x for name, x in rest.items() if name in changes}
    frozen = {name: x for name, x in rest.items() if name not in changes}
    return Model(forward, params, batch, state=state, frozen=frozen)


def _of_pairs(keras_loss: Callable[..., Any]) -> Callable[..., Any]:
    return lambda net, batch: keras_loss(batch[1], net(batch[0]))
