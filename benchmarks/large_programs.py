"""Measures the first call of very long and very wide programs."""

import argparse
import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import federated_language as fl
import jax
import numpy as np

import tff_xla

AT_CLIENTS = fl.FederatedType(np.float32, fl.CLIENTS)
Program = tuple[Any, tuple[Any, ...]]  # A computation, and the arguments of a call.


def steps(count: int) -> Program:
    """Each client calls a local computation `count` times in a row."""
    add = tff_xla.computation(lambda x: x + 1, np.float32)

    @fl.federated_computation(AT_CLIENTS)
    def chain(x: Any) -> Any:
        for _ in range(count):
            x = fl.federated_map(add, x)
        return fl.federated_sum(x)

    return chain, ([1.0, 2.0, 3.0],)


def stages(count: int) -> Program:
    """`count` sums, each of which needs the one before."""
    add = tff_xla.computation(lambda x, y: x + y / 6, np.float32, np.float32)

    @fl.federated_computation(AT_CLIENTS)
    def chain(x: Any) -> Any:
        total = fl.federated_sum(x)
        for _ in range(count - 1):
            sent = fl.federated_broadcast(total)
            total = fl.federated_sum(fl.federated_map(add, (x, sent)))
        return total

    return chain, ([1.0, 2.0, 3.0],)


def tensors(count: int) -> Program:
    """A round of FedAvg on a model of `count` tensors."""
    weights = {f"w{i:05}": np.full(2, i, np.float32) for i in range(count)}
    model = tff_xla.type_of(weights)

    @tff_xla.computation(model, np.float32)
    def train(weights: Any, x: Any) -> Any:
        return jax.tree.map(lambda w: w + x, weights)

    @fl.federated_computation(fl.FederatedType(model, fl.SERVER), AT_CLIENTS)
    def fed_avg(weights: Any, x: Any) -> Any:
        trained = fl.federated_map(train, (fl.federated_broadcast(weights), x))
        return fl.federated_mean(trained, x)

    return fed_avg, (weights, [1.0, 2.0, 3.0])


def nodes(count: int) -> Program:
    """A graph with a chain of `count` additions, made without TensorFlow."""
    from tff_xla._src.frontends.tensorflow.graph import schema

    graph = schema.parse_graph(b"")
    graph.node.add(name="n0", op="Placeholder")
    for i in range(count):
        graph.node.add(name=f"n{i + 1}", op="AddV2", input=[f"n{i}", "n0"])
    proto = fl.federated_computation(lambda x: x, np.float32).to_proto()
    proto.tensorflow.graph_def.value = graph.SerializeToString()
    proto.tensorflow.parameter.tensor.tensor_name = "n0:0"
    proto.tensorflow.result.tensor.tensor_name = f"n{count}:0"
    return fl.framework.ConcreteComputation.from_proto(proto), (1.0,)


PROGRAMS = {
    steps: (2500, 5000, 10_000),
    tensors: (500, 1000, 2000),
    nodes: (2500, 5000, 10_000),
    stages: (25, 50, 100),
}


@contextlib.contextmanager
def timing(seconds: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] += time.perf_counter() - start


def measure(make: Any, size: int) -> dict[str, float]:
    """Returns the seconds of each phase."""
    seconds: dict[str, float] = collections.defaultdict(float)
    compile_ = jax.stages.Lowered.compile
    jax.stages.Lowered.compile = timing(seconds, "XLA")(compile_)
    with timing(seconds, "fl"):
        computation, args = make(size)
    with timing(seconds, "first call"):
        jax.block_until_ready(computation(*args))
    with timing(seconds, "second call"):
        jax.block_until_ready(computation(*args))
    jax.stages.Lowered.compile = compile_
    return seconds


def main() -> None:
    named = {make.__name__: make for make in PROGRAMS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=named)
    parser.add_argument("sizes", type=int, nargs="*")
    options = parser.parse_args()
    make = named[options.program]
    tff_xla.set_sync_local_xla_execution_context()
    measure(make, 2)  # Starts XLA.
    for size in options.sizes or PROGRAMS[make]:
        s = measure(make, size)
        print(
            f"{size} {options.program}: defined in {s['fl']:.1f} s; first call "
            f"{s['first call']:.1f} s, of which XLA {s['XLA']:.1f} s; second call "
            f"{s['second call'] * 1000:.0f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
