"""Writes the gradient of a step of DP-SGD, for the models of `training`.

A model of whole numbers gets whole weights for its examples, and whole noise.
"""

_SOURCE = """\
def private(weights, x, y):
    each = jax.vmap(jax.value_and_grad(loss1), (None, 0, 0))
    values, grads = each(weights, x[:, None], y[:, None])
    squares = sum(jax.vmap(lambda g: {square})(g) for g in grads)
    scales = {scales}
    key = jax.random.key(y.sum())
    noised = [{total} + {noise} for g in grads]
    return values.sum() + jnp.sqrt(squares).sum(), noised


"""
_SQUARES = [
    "jnp.square(g).sum()",
    "(jnp.square(g.real) + jnp.square(g.imag)).sum()",
    "jnp.vdot(g, g)",
    "(jnp.abs(g.ravel()) ** 2).sum()",
    "(g.T * g.T).sum()",
]
_TOTALS = [
    "jnp.tensordot(scales, g, 1)",
    "jax.vmap(jnp.multiply)(scales, g).sum(0)",
    "(jnp.moveaxis(g, 0, -1) / (1 / scales)).sum(-1)",
    "jax.vmap(lambda s, g: jnp.where(s < 1, g * s, g))(scales, g).sum(0)",
    "jax.vmap(lambda s, g: jnp.where(s < 2, g * s, 0))(scales, g).sum(0)",
]


def source(choices, whole):
    """Returns `private`, which stands for `jax.value_and_grad(loss1)`."""
    width = choices.pick([32, 16, 8])
    bits = f"jax.random.bits(key, g.shape[1:], np.uint{width})"
    return _SOURCE.format(
        square=choices.pick(_SQUARES),
        scales="jnp.where(squares > 40, FLOAT(1), FLOAT(2))"
        if whole
        else "1 / jnp.maximum(jnp.sqrt(squares), 1)",
        total=choices.pick(_TOTALS),
        noise=f"({bits} % 3).astype(FLOAT)"
        if whole
        else "jax.random.normal(key, g.shape[1:], FLOAT)",
    )
