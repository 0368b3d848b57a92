"""The fused updates that Keras's legacy and TensorFlow 1's optimizers use.

Each function takes the node and the op's inputs, with values in place of variables,
and returns the new values of the variables.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.values import Handle, resources, to_jax
from tff_xla._src.passes import effects

Arrays = tuple[jax.Array, ...]
Update = Callable[..., Arrays]
_DEFAULTS = {
    "multiply_linear_by_lr": False,
    "update_slots": True,
    "use_nesterov": False,
}


def _optimizer(
    *names: str, indices_at: int | None = None
) -> Callable[[Update], Update]:
    """Registers `ResourceApply*`, and `ResourceSparseApply*` if it has `indices_at`."""

    def register(update: Update) -> Update:
        def apply(node: Node, *inputs: Any) -> None:
            handles = [x for x in inputs if isinstance(x, Handle)]
            values = [to_jax(resources.read(handle)) for handle in handles]
            others = list(map(to_jax, inputs[len(handles) :]))
            if indices_at and node.op.startswith("ResourceSparse"):
                new = _by_rows(update, node, values, others, indices_at - len(handles))
            else:
                new = update(node, *values, *others)
            for pair in zip(handles, new, strict=True):
                resources.write(*pair)

        for name in names:
            raw_rule(f"ResourceApply{name}", defaults=_DEFAULTS)(apply)
            if indices_at:
                raw_rule(f"ResourceSparseApply{name}", defaults=_DEFAULTS)(apply)
        return update

    return register


def _by_rows(
    update: Update, node: Node, values: PyTree, others: list[jax.Array], at: int
) -> Arrays:
    """Updates the rows `others[at]` one after the other, since an index may repeat."""
    *before, gradients, indices = others[: at + 1]
    inside = (indices >= 0) & (indices < values[0].shape[0])
    effects.check(inside, "An index is out of range.")

    def step(values: PyTree, row: Arrays) -> tuple[PyTree, None]:
        index, gradient = row
        args = [*before, gradient, *others[at + 1 :]]
        rows = update(node, *(x[index] for x in values), *args)
        return [x.at[index].set(r) for x, r in zip(values, rows, strict=True)], None

    return lax.scan(step, values, (indices, gradients))[0]


@_optimizer("GradientDescent")
def _descent(node: Node, *args: jax.Array) -> Arrays:
    x, rate, grad = args
    return (x - rate * grad,)


@_optimizer("Momentum", indices_at=4)
def _momentum(node: Node, *args: jax.Array) -> Arrays:
    x, total, rate, grad, momentum = args
    total = total * momentum + grad
    direction = grad + momentum * total if node["use_nesterov"] else total
    return x - rate * direction, total


@_optimizer("KerasMomentum", indices_at=4)
def _keras_momentum(node: Node, *args: jax.Array) -> Arrays:
    x, speed, rate, grad, momentum = args
    speed = speed * momentum - rate * grad
    change = speed * momentum - rate * grad if node["use_nesterov"] else speed
    return x + change, speed


def _blend(average: jax.Array, x: jax.Array, decay: jax.Array) -> jax.Array:
    return average + (x - average) * (1 - decay)


@_optimizer("Adam")
def _adam(node: Node, *args: jax.Array) -> Arrays:
    x, m, v, power1, power2, rate, beta1, beta2, epsilon, grad = args
    m, v = _blend(m, grad, beta1), _blend(v, grad * grad, beta2)
    rate = rate * jnp.sqrt(1 - power2) / (1 - power1)
    direction = _blend(m, grad, beta1) if node["use_nesterov"] else m
    return x - rate * direction / (jnp.sqrt(v) + epsilon), m, v


@_optimizer("AdamWithAmsgrad")
def _amsgrad(node: Node, *args: jax.Array) -> Arrays:
    x, m, v, peak, power1, power2, rate, beta1, beta2, epsilon, grad = args
    m, v = _blend(m, grad, beta1), _blend(v, grad * grad, beta2)
    peak, rate = jnp.maximum(peak, v), rate * jnp.sqrt(1 - power2) / (1 - power1)
    return x - rate * m / (jnp.sqrt(peak) + epsilon), m, v, peak


@_optimizer("AdaMax")
def _adamax(node: Node, *args: jax.Array) -> Arrays:
    x, m, v, power1, rate, beta1, beta2, epsilon, grad = args
    m, v = _blend(m, grad, beta1), jnp.maximum(beta2 * v, jnp.abs(grad))
    return x - rate / (1 - power1) * m / (v + epsilon), m, v


@_optimizer("Adagrad", indices_at=4)
def _adagrad(node: Node, *args: jax.Array) -> Arrays:
    x, total, rate, grad = args
    return _adagrad_v2(node, x, total, rate, 0, grad)


@_optimizer("AdagradV2", indices_at=5)
def _adagrad_v2(node: Node, *args: jax.Array) -> Arrays:
    x, total, rate, epsilon, grad = args
    total = total + grad * grad if node["update_slots"] else total
    return x - rate * grad / (jnp.sqrt(total) + epsilon), total


@_optimizer("Adadelta", indices_at=7)
def _adadelta(node: Node, *args: jax.Array) -> Arrays:
    x, squares, moves, rate, rho, epsilon, grad = args
    squares = _blend(squares, grad * grad, rho)
    move = jnp.sqrt(moves + epsilon) * lax.rsqrt(squares + epsilon) * grad
    return x - rate * move, squares, _blend(moves, move * move, rho)


@_optimizer("RMSProp", indices_at=8)
def _rmsprop(node: Node, *args: jax.Array) -> Arrays:
    x, squares, speed, rate, rho, momentum, epsilon, grad = args
    squares = _blend(squares, grad * grad, rho)
    speed = momentum * speed + rate * grad * lax.rsqrt(squares + epsilon)
    return x - speed, squares, speed


@_optimizer("CenteredRMSProp", indices_at=9)
def _centered_rmsprop(node: Node, *args: jax.Array) -> Arrays:
    x, mean, squares, speed, rate, rho, momentum, epsilon, grad = args
    mean, squares = _blend(mean, grad, rho), _blend(squares, grad * grad, rho)
    speed = momentum * speed + rate * grad * lax.rsqrt(squares - mean * mean + epsilon)
    return x - speed, mean, squares, speed


@_optimizer("Ftrl", "FtrlV2", indices_at=4)
def _ftrl(node: Node, *args: jax.Array) -> Arrays:
    x, old, linear, grad, rate, l1, l2, *shrinkage, power = args
    total = old + grad * grad
    grad = grad + 2 * shrinkage[0] * x if shrinkage else grad
    scale = rate if node["multiply_linear_by_lr"] else 1
    linear += (grad - (total**-power - old**-power) / rate * x) * scale
    quadratic = (total**-power / rate + 2 * l2) * scale
    excess = jnp.sign(linear) * l1 * scale - linear
    return jnp.where(jnp.abs(linear) > l1 * scale, excess / quadratic, 0), total, linear


@_optimizer("ProximalGradientDescent", indices_at=5)
def _proximal(node: Node, *args: jax.Array) -> Arrays:
    x, rate, l1, l2, grad = args
    x = x - rate * grad
    return (jnp.sign(x) * jnp.maximum(jnp.abs(x) - rate * l1, 0) / (1 + rate * l2),)


@_optimizer("ProximalAdagrad", indices_at=6)
def _proximal_adagrad(node: Node, *args: jax.Array) -> Arrays:
    x, total, rate, l1, l2, grad = args
    total = total + grad * grad
    return *_proximal(node, x, rate * lax.rsqrt(total), l1, l2, grad), total


@_optimizer("AdagradDA", indices_at=4)
def _dual_averaging(node: Node, *args: jax.Array) -> Arrays:
    x, total, squares, grad, rate, l1, l2, step = args
    total, squares, step = total + grad, squares + grad * grad, step.astype(x.dtype)
    shrunk = jnp.sign(total) * jnp.maximum(jnp.abs(total) - l1 * step, 0)
    return -rate * shrunk / (l2 * step * rate + jnp.sqrt(squares)), total, squares


@_optimizer("AddSign", "PowerSign")
def _signs(node: Node, *args: jax.Array) -> Arrays:
    x, m, rate, base, decay, beta, grad = args
    m = _blend(m, grad, beta)
    agreement = decay * jnp.sign(grad) * jnp.sign(m)
    adds = node.op.endswith("AddSign")
    scale = base + agreement if adds else jnp.exp(base * agreement)
    return x - rate * scale * grad, m
