"""The deep workloads' models, and their round."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

import tff_xla
from benchmarks import compiled
from benchmarks.models import Weights, cross_entropy
from benchmarks.workloads import Round, Workload


def _layer(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """A convolution and a group norm with one group."""
    x = jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )
    return jax.nn.standardize(x, axis=(1, 2, 3))


def _resnet(kernels: Iterator[jax.Array], x: jax.Array) -> jax.Array:
    x = jax.nn.relu(_layer(x, next(kernels), 2))
    x = jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
    )
    for kernel in kernels:
        widens = kernel.shape[3] > kernel.shape[2]
        y = _layer(jax.nn.relu(_layer(x, kernel, 1 + widens)), next(kernels))
        x = jax.nn.relu(y + (_layer(x, next(kernels), 2) if widens else x))
    return x


def _mobilenet(kernels: Iterator[jax.Array], x: jax.Array) -> jax.Array:
    x = jax.nn.relu(_layer(x, next(kernels), 2))
    for block, depthwise in enumerate(kernels):
        x = jax.nn.relu(_layer(x, depthwise, 1 + block % 2))
        x = jax.nn.relu(_layer(x, next(kernels)))
    return x


def fed_avg(workload: Workload) -> Round:
    """Each round starts from the first weights: these models amplify rounding fast."""
    body = {"resnet18": _resnet, "mobilenet": _mobilenet}[workload.name]

    def losses(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
        return cross_entropy(body(iter(weights[:-1]), x).mean((1, 2)) @ weights[-1], y)

    tff_xla.set_sync_local_xla_execution_context()
    start = jax.device_put(workload.weights())
    run = compiled.fed_avg(start, workload.features, losses)
    population = tff_xla.Population(map(workload.batches, workload.each_client()))
    return lambda _, ids: run(start, population[ids])
