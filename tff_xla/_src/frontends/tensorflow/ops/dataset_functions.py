"""Ops that transform a dataset with a function, or run through it."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import compat
from tff_xla._src.frontends.tensorflow.datasets import (
    compiled,
    dataset,
    iterators,
    shuffling,
    streams,
)
from tff_xla._src.frontends.tensorflow.datasets.dataset import (
    Cardinality,
    Closure,
    Consumer,
    Dataset,
    Element,
    MakeStream,
    Stream,
)
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.interpreter import growth, nested_trace
from tff_xla._src.frontends.tensorflow.random import seeding
from tff_xla._src.frontends.tensorflow.values import Handle, resources, tensors, to_jax
from tff_xla._src.frontends.tensorflow.values.tensor_list import Optional
from tff_xla._src.passes import effects
from tff_xla._src.values import sequences


def _closure(node: Node, key: str, inputs: Sequence[object]) -> Closure:
    """Returns the function with its captured arguments, which `inputs` start with."""
    return Closure(node.function(key), inputs[: len(node["Targuments"])])


def _with_room(node: Node, source: Dataset, state: Sequence[object]) -> list[object]:
    """Makes room in the lists that grow with each element."""
    grown = compat.is_tracing() and growth.of_loop(node.function("f"), len(state))
    if not grown:
        return list(state)
    with resources.using(dict(resources.current())):  # Counting is not an iteration.
        return grown.reserve(state, source.indexed().capacity)


@raw_rule("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2")
def _map(node: Node, source: Dataset, *inputs: object) -> Dataset:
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


@raw_rule("ScanDataset")
def _scan(node: Node, source: Dataset, *inputs: object) -> Dataset:
    count = len(node["Tstate"])
    initial, fn = inputs[:count], _closure(node, "f", inputs[count:])

    def fused(inner: Consumer, state: list[Any]) -> list[Any]:
        def step(both: list[Any], element: Element) -> list[Any]:
            results = fn(*both[:count], *element)
            return [*results[:count], *inner.step(both[count:], results[count:])]

        outer = inner.after(count, step, fn.writes)
        return source.reduce(outer, [*_with_room(node, source, initial), *state])[
            count:
        ]

    return source.derive(
        lambda: compiled.scan(source.indexed(), fn, initial),
        lambda: streams.scan(source.stream(), fn, initial),
        fused=fused,
        random=False,
        volatile=source.volatile or source.random or fn.random,
        rows=source.rows,
    )


def _selected(
    source: Dataset,
    fn: Closure,
    indexed: Callable[[sequences.Indexed, Closure], sequences.Indexed],
    stream: MakeStream,
    **more: object,
) -> Dataset:
    """Returns a dataset for which `fn` decides which elements there are."""
    repeatable = source.repeatable()
    return repeatable.derive(
        lambda: indexed(repeatable.indexed(), fn),
        stream,
        cardinality=Cardinality.UNKNOWN,
        volatile=repeatable.volatile or fn.random,
        **more,
    )


@raw_rule("TakeWhileDataset")
def _take_while(node: Node, source: Dataset, *inputs: object) -> Dataset:
    test = _closure(node, "predicate", inputs)

    def fused(inner: Consumer, state: list[Any]) -> list[Any]:
        def step(both: list[Any], element: Element) -> list[Any]:
            passes = to_jax(test(*element)[0])
            branches = [lambda x: x[0], lambda x: list(inner.step(*x))]
            operands = [both[1:], list(element)]
            state = nested_trace.switch(passes.astype(np.int32), branches, operands)
            return [passes, *state]

        def goes_on(both: list[Any]) -> jax.Array:
            inner_goes_on = not inner.goes_on or inner.goes_on(both[1:])
            return jnp.logical_and(both[0], inner_goes_on)

        outer = dataclasses.replace(inner.after(1, step, test.writes), goes_on=goes_on)
        return source.reduce(outer, [np.array(True), *state])[1:]

    def stream() -> Stream:
        return itertools.takewhile(lambda element: test(*element)[0], source.stream())

    return _selected(source, test, compiled.take_while, stream, fused=fused)


@raw_rule("FilterDataset", "ParallelFilterDataset")
def _filter(node: Node, source: Dataset, *inputs: object) -> Dataset:
    test = _closure(node, "predicate", inputs)

    def stream() -> Stream:
        return (element for element in source.stream() if test(*element)[0])

    return _selected(source, test, compiled.filtered, stream)


@raw_rule(
    "FlatMapDataset",
    "InterleaveDataset",
    "ParallelInterleaveDatasetV2",
    "ParallelInterleaveDatasetV3",
    "ParallelInterleaveDatasetV4",
)
def _interleave(node: Node, source: Dataset, *inputs: Any) -> Dataset:
    fn = _closure(node, "f", inputs)
    settings = inputs[len(node["Targuments"]) :][:2]
    cycle, block = [tensors.integer(x, "an interleaving") for x in settings] or (1, 1)
    cycle = (os.cpu_count() or 1) if cycle == -1 else cycle
    if min(cycle, block) < 1:
        raise ValueError("The cycle and block lengths must be greater than zero.")

    def indexed(sequence: sequences.Indexed, fn: Closure) -> sequences.Indexed:
        if cycle == 1:
            return compiled.flat_map(sequence, fn)
        return dataset.stepwise_only("interleaved datasets")()

    def stream() -> Stream:
        inner = (fn(*element)[0].stream() for element in source.stream())
        return streams.interleave(inner, cycle, block)

    return _selected(source, fn, indexed, stream)


@raw_rule("GroupByWindowDataset")
def _group_by_window(node: Node, source: Dataset, *inputs: object) -> Dataset:
    captured = iter(inputs)
    key_of, reduce, size_of = (
        Closure(
            node.function(name),
            [next(captured) for _ in node[f"T{name}_other_arguments"]],
        )
        for name in ("key_func", "reduce_func", "window_size_func")
    )

    def stream() -> Stream:
        for key, group in streams.groups(source.stream(), key_of, size_of):
            yield from reduce(key, dataset.listed(group))[0].stream()

    refuse = dataset.stepwise_only("groups of elements")
    return source.derive(refuse, stream, cardinality=Cardinality.UNKNOWN)


@raw_rule("ReduceDataset")
def _reduce(node: Node, source: Dataset, *inputs: object) -> list[object]:
    count = len(node["Tstate"])
    fn = _closure(node, "f", inputs[count:])
    consumer = Consumer(
        lambda state, element: fn(*state, *element),
        fn.writes,
        node.function("f").unchanged,
    )
    with seeding.iteration(), shuffling.restarted():
        final = source.reduce(consumer, _with_room(node, source, inputs[:count]))
    return growth.released(final, inputs)


@raw_rule("DatasetCardinality")
def _cardinality(node: Node, source: Dataset) -> jax.Array | np.int64:
    if source.cardinality is not Cardinality.KNOWN:
        return np.int64(source.cardinality.value)
    with resources.using(dict(resources.current())):  # Counting is not an iteration.
        if compat.is_tracing():
            return compiled.as_int64(source.indexed().length)
        return np.int64(sum(1 for _ in source.stream()))


@raw_rule("DatasetToSingleElement")
def _single_element(node: Node, source: Dataset) -> list[object]:
    message = "The dataset must have exactly one element."
    if not compat.is_tracing():
        elements = list(
            itertools.islice(seeding.with_own_generators(source.stream()), 2)
        )
        effects.check(len(elements) == 1, message)
        return list(elements[0])
    sequence = source.indexed()
    effects.check(sequence.length == 1, message)
    return list(sequence.element(np.int32(0)))


@raw_rule("AnonymousIteratorV3", "IteratorV2")
def _iterator(node: Node) -> Handle:
    return resources.allocate(None, node if "shared_name" in node else None)


@raw_rule("AnonymousIteratorV2", outputs=("handle", "deleter"))
def _iterator_and_deleter(node: Node) -> tuple[Handle, Handle]:
    return resources.allocate(), Handle()


@raw_rule("DeleteIterator")
def _delete_iterator(node: Node, *_: object) -> None:
    """Nothing needs freeing: the heap ends with the call."""


@raw_rule("MakeIterator")
def _make_iterator(node: Node, source: Dataset, handle: Handle) -> None:
    iterators.start(handle, source)


@raw_rule("IteratorGetNextAsOptional")
def _next_if_any(node: Node, handle: Handle) -> Optional:
    return iterators.advance(handle)


@raw_rule("IteratorGetNext", "IteratorGetNextSync")
def _next(node: Node, handle: Handle) -> Sequence[object]:
    element = iterators.advance(handle)
    effects.check(element.has_value, "End of sequence.")
    if element.values is None:
        raise ValueError("End of sequence.")
    return element.values
