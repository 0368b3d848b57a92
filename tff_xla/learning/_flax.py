"""Models from Flax modules."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tff_xla.learning import _model


def from_linen(
    module: Any,
    variables: Mapping[str, Any],
    loss: Callable[..., Any],
    batch: Any,
    *,
    trainable: Callable[[tuple[str, ...]], bool] = lambda path: True,
) -> _model.Model:
    """Returns the `Model` of a Flax linen module.

    Args:
        module: The module.
        variables: What `module.init` returned. Collections other than `params`, such
            as `batch_stats`, are the model's state.
        loss: `loss(module, batch)`, as for `Model`. The module is bound to its
            variables and keys. The loss may also take `key` and `training`.
        batch: As for `Model`.
        trainable: Tells from a parameter's path whether to train it or freeze it.
    """
    from flax import core, linen, traverse_util

    state = core.unfreeze(dict(variables))
    if "params" not in state:
        raise ValueError("`variables` has no `params`; pass all that `init` returned.")
    flat = traverse_util.flatten_dict(state.pop("params"))
    params = {path: x for path, x in flat.items() if trainable(path)}
    frozen = {path: x for path, x in flat.items() if path not in params}

    def forward(
        params: Any, batch: Any, *, key: Any, training: bool, state: Any, frozen: Any
    ) -> Any:
        own, key = jax.random.split(key)

        def bound_loss(bound: Any) -> Any:
            return _model.call(loss, bound, batch, key=key, training=training)

        flat = traverse_util.flatten_dict(params) | traverse_util.flatten_dict(frozen)
        variables = {"params": traverse_util.unflatten_dict(flat), **state}
        # Any stream, `dropout` included, falls back on the key of `params`.
        result, state = linen.apply(bound_loss, module, mutable=list(state))(
            variables, rngs={"params": own}
        )
        return *_model.with_metrics(result), core.unfreeze(state)

    params, frozen = map(traverse_util.unflatten_dict, (params, frozen))
    return _model.Model(forward, params, batch, state=state, frozen=frozen)


def from_nnx(
    module: Any, loss: Callable[..., Any], batch: Any, *, trainable: Any = None
) -> _model.Model:
    """Returns the `Model` of a Flax NNX module, which is left as it is.

    `nnx.update(module, state.params, state.model_state)` puts trained weights into it.

    Args:
        module: The module. Variables that are not parameters are the model's state.
        loss: `loss(module, batch)`, as for `Model`. The module is in training or in
            evaluation mode, and has fresh keys. It may also take `key` and `training`.
        batch: As for `Model`.
        trainable: A filter, such as `nnx.LoRAParam`. Other parameters are frozen.
    """
    from flax import nnx

    # A filter by path would also take the statistics under that path.
    trainable = nnx.All(trainable or nnx.Param, nnx.Not(nnx.BatchStat))
    graph, *parts = nnx.split(module, nnx.RngState, trainable, nnx.Param, ...)
    streams, params, frozen, state = map(nnx.to_pure_dict, parts)
    streams = jax.eval_shape(lambda: streams)

    def forward(
        params: Any, batch: Any, *, key: Any, training: bool, state: Any, frozen: Any
    ) -> Any:
        own, key = jax.random.split(key)
        merged = nnx.merge(graph, _reseeded(streams, own), params, frozen, state)
        merged.train() if training else merged.eval()
        result = _model.call(loss, merged, batch, key=key, training=training)
        # What the call has sown is left out.
        after = dict(jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(merged))))
        state = jax.tree.map_with_path(lambda path, _: after[path], state)
        return *_model.with_metrics(result), state

    return _model.Model(forward, params, batch, state=state, frozen=frozen)


def _reseeded(streams: Any, key: jax.Array) -> Any:
    """Returns new keys and counts in the shapes of `streams`."""
    leaves, tree = jax.tree.flatten(streams)
    fresh = [
        jax.random.split(jax.random.fold_in(key, i), x.size).reshape(x.shape)
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        else jnp.zeros(x.shape, x.dtype)
        for i, x in enumerate(leaves)
    ]
    return jax.tree.unflatten(tree, fresh)
