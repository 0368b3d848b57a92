"""Ops that transform a dataset with a function, or run through it."""

import dataclasses
import functools
import itertools
import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src import compat, effects
from tff_xla._src.tensorflow.datasets import compiled, dataset, iterators, streams
from tff_xla._src.tensorflow.datasets.dataset import (
    Cardinality,
    Closure,
    Consumer,
    Dataset,
)
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.interpreter import nested_trace
from tff_xla._src.tensorflow.random import seeding
from tff_xla._src.tensorflow.values import resources, tensors

_rule = functools.partial(op_registry.rule, inputs="raw")


def _closure(node: graphs.Node, key: str, inputs: Any) -> Closure:
    """Returns the function with its captured arguments, which `inputs` start with."""
    return Closure(node.function(key), inputs[: len(node["Targuments"])])


@_rule("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2")
def _map(node: graphs.Node, source: Dataset, *inputs: Any) -> Dataset:
    fn = _closure(node, "f", inputs)

    def fused(inner: Consumer, state: list[Any]) -> list[Any]:
        outer = dataclasses.replace(
            inner,
            step=lambda state, element: inner.step(state, fn(*element)),
            writes=inner.writes or fn.writes,
        )
        return source.reduce(outer, state)

    return source.derive(
        lambda: source.indexed().restructure(fn.pure),
        lambda: (fn(*element) for element in source.stream()),
        fused=fused,
        random=source.random or fn.random,
        rows=source.rows,
    )


@_rule("ScanDataset")
def _scan(node: graphs.Node, source: Dataset, *inputs: Any) -> Dataset:
    count = len(node["Tstate"])
    initial, fn = inputs[:count], _closure(node, "f", inputs[count:])

    def fused(inner: Consumer, state: list[Any]) -> list[Any]:
        def step(both: list[Any], element: dataset.Element) -> list[Any]:
            results = fn(*both[:count], *element)
            return [*results[:count], *inner.step(both[count:], results[count:])]

        outer = inner.after(count, step, fn.writes)
        return source.reduce(outer, [*initial, *state])[count:]

    return source.derive(
        lambda: compiled.scan(source.indexed(), fn, initial),
        lambda: streams.scan(source.stream(), fn, initial),
        fused=fused,
        random=False,
        volatile=source.volatile or source.random or fn.random,
        rows=source.rows,
    )


def _selected(
    source: Dataset, fn: Closure, indexed: Any, stream: Any, **more: Any
) -> Dataset:
    """Returns a dataset for which `fn` decides which elements there are."""
    settled = source.settled()
    return settled.derive(
        lambda: indexed(settled.indexed(), fn),
        stream,
        cardinality=Cardinality.UNKNOWN,
        volatile=settled.volatile or fn.random,
        **more,
    )


@_rule("TakeWhileDataset")
def _take_while(node: graphs.Node, source: Dataset, *inputs: Any) -> Dataset:
    test = _closure(node, "predicate", inputs)

    def fused(inner: Consumer, state: list[Any]) -> list[Any]:
        def step(both: list[Any], element: dataset.Element) -> list[Any]:
            passes = tensors.to_jax(test(*element)[0])
            branches = [lambda x: x[0], lambda x: list(inner.step(*x))]
            operands = [both[1:], list(element)]
            return [
                passes,
                *nested_trace.switch(passes.astype(np.int32), branches, operands),
            ]

        def goes_on(both: list[Any]) -> Any:
            return jnp.logical_and(
                both[0], not inner.goes_on or inner.goes_on(both[1:])
            )

        outer = dataclasses.replace(inner.after(1, step, test.writes), goes_on=goes_on)
        return source.reduce(outer, [np.array(True), *state])[1:]

    def stream() -> streams.Stream:
        return itertools.takewhile(lambda element: test(*element)[0], source.stream())

    return _selected(source, test, compiled.take_while, stream, fused=fused)


@_rule("FilterDataset", "ParallelFilterDataset")
def _filter(node: graphs.Node, source: Dataset, *inputs: Any) -> Dataset:
    test = _closure(node, "predicate", inputs)

    def stream() -> streams.Stream:
        return (element for element in source.stream() if test(*element)[0])

    return _selected(source, test, compiled.filtered, stream)


@_rule(
    "FlatMapDataset",
    "InterleaveDataset",
    "ParallelInterleaveDatasetV2",
    "ParallelInterleaveDatasetV3",
    "ParallelInterleaveDatasetV4",
)
def _interleave(node: graphs.Node, source: Dataset, *inputs: Any) -> Dataset:
    fn = _closure(node, "f", inputs)
    settings = inputs[len(node["Targuments"]) :][:2]
    cycle, block = [tensors.integer(x, "an interleaving") for x in settings] or (1, 1)
    cycle = (os.cpu_count() or 1) if cycle == -1 else cycle
    if min(cycle, block) < 1:
        raise ValueError("The cycle and block lengths must be greater than zero.")

    def indexed(sequence: Any, fn: Closure) -> Any:
        if cycle == 1:
            return compiled.flat_map(sequence, fn)
        return dataset.stepwise_only("interleaved datasets")()

    def stream() -> streams.Stream:
        inner = (fn(*element)[0].stream() for element in source.stream())
        return streams.interleave(inner, cycle, block)

    return _selected(source, fn, indexed, stream)


@_rule("GroupByWindowDataset")
def _group_by_window(node: graphs.Node, source: Dataset, *inputs: Any) -> Dataset:
    captured = iter(inputs)
    key_of, reduce, size_of = (
        Closure(
            node.function(name),
            [next(captured) for _ in node[f"T{name}_other_arguments"]],
        )
        for name in ("key_func", "reduce_func", "window_size_func")
    )

    def stream() -> streams.Stream:
        for key, group in streams.groups(source.stream(), key_of, size_of):
            yield from reduce(key, dataset.listed(group))[0].stream()

    refuse = dataset.stepwise_only("groups of elements")
    return source.derive(refuse, stream, cardinality=Cardinality.UNKNOWN)


@_rule("ReduceDataset")
def _reduce(node: graphs.Node, source: Dataset, *inputs: Any) -> Any:
    count = len(node["Tstate"])
    fn = _closure(node, "f", inputs[count:])
    consumer = Consumer(
        lambda state, element: fn(*state, *element),
        fn.writes,
        node.function("f").unchanged,
    )
    with seeding.iteration():
        return source.reduce(consumer, list(inputs[:count]))


@_rule("DatasetCardinality")
def _cardinality(node: graphs.Node, source: Dataset) -> Any:
    if source.cardinality is not Cardinality.KNOWN:
        return np.int64(source.cardinality.value)
    with resources.using(dict(resources.current())):  # Counting is not an iteration.
        if compat.is_tracing():
            return compiled.wide(source.indexed().length)
        return np.int64(sum(1 for _ in source.stream()))


@_rule("DatasetToSingleElement")
def _single_element(node: graphs.Node, source: Dataset) -> Any:
    message = "The dataset must have exactly one element."
    if not compat.is_tracing():
        elements = list(itertools.islice(seeding.apart(source.stream()), 2))
        effects.check(len(elements) == 1, message)
        return list(elements[0])
    sequence = source.indexed()
    effects.check(sequence.length == 1, message)
    return list(sequence.element(np.int32(0)))


@_rule("AnonymousIteratorV3", "IteratorV2")
def _iterator(node: graphs.Node) -> resources.Handle:
    return resources.allocate(None, node if "shared_name" in node else None)


@_rule("AnonymousIteratorV2", outputs=("handle", "deleter"))
def _iterator_and_deleter(node: graphs.Node) -> Any:
    return resources.allocate(), resources.Handle()


@_rule("DeleteIterator")
def _delete_iterator(node: graphs.Node, *_: Any) -> None:
    return None


@_rule("MakeIterator")
def _make_iterator(
    node: graphs.Node, source: Dataset, handle: resources.Handle
) -> None:
    iterators.start(handle, source)


@_rule("IteratorGetNextAsOptional")
def _next_if_any(node: graphs.Node, handle: resources.Handle) -> Any:
    return iterators.advance(handle)


@_rule("IteratorGetNext", "IteratorGetNextSync")
def _next(node: graphs.Node, handle: resources.Handle) -> Any:
    element = iterators.advance(handle)
    effects.check(element.has_value, "End of sequence.")
    if element.values is None:
        raise ValueError("End of sequence.")
    return element.values
