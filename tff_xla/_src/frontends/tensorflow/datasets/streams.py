"""Dataset transformations as generators, for the stepwise interpreter."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tff_xla._src.frontends.tensorflow.datasets.dataset import Closure, Element, Stream
from tff_xla._src.passes import effects


def slices(components: Element) -> Stream:
    """Yields the rows of the tensors."""
    arrays = list(map(np.asarray, components))
    counts = set(map(len, arrays))
    effects.check(len(counts) == 1, "All components must have the same first size.")
    return ([x[i, ...] for x in arrays] for i in range(len(arrays[0])))


def repeat(start: Callable[[], Stream], count: int) -> Stream:
    """Yields `count` iterations, or if that is negative, all until one is empty."""
    for _ in itertools.count() if count < 0 else range(count):
        empty = True
        for element in start():
            empty = False
            yield element
        if empty and count < 0:
            return


def chunks(
    source: Stream, size: int, drop_remainder: bool
) -> Iterator[list[tuple[np.ndarray, ...]]]:
    """Yields for each `size` elements a list of their components, each a tuple."""
    while chunk := list(itertools.islice(source, size)):
        if len(chunk) == size or not drop_remainder:
            yield list(zip(*chunk, strict=True))


def stack(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks one component of a batch."""
    shapes = {row.shape for row in rows}
    effects.check(len(shapes) == 1, "Cannot batch tensors with different shapes.")
    return np.stack(rows)


def stack_padded(
    rows: Sequence[np.ndarray], shape: Sequence[int], filler: Any
) -> np.ndarray:
    """Stacks arrays filled up to `shape`, where -1 is the largest size."""
    largest = list(map(max, zip(*(row.shape for row in rows), strict=True)))
    sizes = [most if n < 0 else n for n, most in zip(shape, largest, strict=True)]
    effects.check(np.less_equal(largest, sizes), "An element exceeds its padded shape.")
    batch = np.array(np.broadcast_to(filler, (len(rows), *sizes)))
    for i, row in enumerate(rows):
        corner: Any = (i, *map(slice, row.shape), ...)
        batch[corner] = row
    return batch


def scan(source: Stream, step: Closure, state: Element) -> Stream:
    """Yields the outputs of `step`, whose first results are its next state."""
    for element in source:
        results = step(*state, *element)
        state = results[: len(state)]
        yield results[len(state) :]


def interleave(sources: Iterator[Stream], cycle: int, block: int) -> Stream:
    """Yields `block` elements in turn from each of `cycle` open streams."""
    slots: list[Stream | None] = [None] * cycle
    exhausted = False
    for i in itertools.cycle(range(cycle)):
        if slots[i] is None and not exhausted:
            slots[i] = next(sources, None)
            exhausted = slots[i] is None
        if exhausted and not any(slots):
            return
        for _ in range(block):
            if (slot := slots[i]) is None or (element := next(slot, None)) is None:
                slots[i] = None
                break
            yield element


def directed(choices: Stream, sources: Sequence[Stream], stop_early: bool) -> Stream:
    """Yields from the chosen source, until one has ended or all have."""
    unfinished = set(range(len(sources)))
    for choice in choices:
        i = int(choice[0])
        effects.check(0 <= i < len(sources), "Selector index out of range.")
        if (element := next(sources[i], None)) is not None:
            yield element
            continue
        unfinished.discard(i)
        if stop_early or not unfinished:
            return


def windows(
    source: Stream, size: int, shift: int, stride: int, drop_remainder: bool
) -> Iterator[list[Element]]:
    """Yields sliding windows of elements."""
    span = (size - 1) * stride + 1
    buffer = list(itertools.islice(source, span))
    while buffer and (len(buffer) == span or not drop_remainder):
        yield buffer[::stride]
        buffer = [*buffer, *itertools.islice(source, shift)][shift:]


def groups(
    source: Stream, key_of: Closure, size_of: Closure
) -> Iterator[tuple[np.ndarray, list[Element]]]:
    """Yields the elements of each key once they fill its window, then the rest."""
    pending = collections.defaultdict(list)
    for element in source:
        key = np.asarray(key_of(*element)[0])
        pending[int(key)].append(element)
        size = int(size_of(key)[0])
        effects.check(size > 0, "The window size must be greater than zero.")
        if len(pending[int(key)]) >= size:
            yield key, pending.pop(int(key))
    for number in sorted(pending):
        yield np.array(number, np.int64), pending[number]


def unique(source: Stream) -> Stream:
    """Yields each scalar once."""
    seen = set()
    for element in source:
        if (value := np.asarray(element[0]).item()) not in seen:
            seen.add(value)
            yield element
