"""Iterators, and the loops that run through one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.datasets.dataset import Dataset
from tff_xla._src.frontends.tensorflow.graph import Function
from tff_xla._src.frontends.tensorflow.interpreter import (
    evaluator,
    growth,
    nested_trace,
)
from tff_xla._src.frontends.tensorflow.random import seeding
from tff_xla._src.frontends.tensorflow.values import (
    Handle,
    Tensor,
    resources,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.tensor_list import Optional
from tff_xla._src.frontends.tensorflow.values.varying_dims import renamer
from tff_xla._src.values import sequences


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Cursor:
    """A traced iterator. Stepwise, an iterator is Python's own."""

    sequence: sequences.Indexed
    index: Tensor
    has_next: bool | None = dataclasses.field(default=None, metadata={"static": True})


class _EarlyExitError(Exception):
    """The loop may end before its iterator does."""


def start(handle: Handle, source: Dataset) -> None:
    """Puts the iterator before the first element of `source`."""
    if not compat.is_tracing():
        resources.write(handle, seeding.with_own_generators(source.stream()))
        return
    sequence = source.indexed()
    has_next = False if sequence.capacity == 0 else None
    resources.write(handle, _Cursor(sequence, np.array(0, np.int32), has_next))


def advance(handle: Handle) -> Optional:
    """Returns the next element, if there is one."""
    cursor = resources.read(handle)
    if not isinstance(cursor, _Cursor):
        element = next(cursor, None)
        return Optional(np.array(element is not None), element and list(element))
    if cursor.has_next is False:
        return Optional(np.array(False), None)
    index, sequence = to_jax(cursor.index), cursor.sequence
    found: Array
    if cursor.has_next:
        found, element = np.array(True), sequence.element(index)
    else:
        found = index < sequence.length
        read, consts = jaxprs.trace(sequence.element, index)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), read.out_shape)
        element = lax.cond(found, lambda: read(consts, index), lambda: blank)
    resources.write(handle, _Cursor(sequence, index + found.astype(np.int32)))
    return Optional(found, list(map(renamer(), element)))


def exhaust(test: Function, body: Function, state: Sequence[Any]) -> list[Any] | None:
    """Runs the steps of `for x in iterator` that get an element, as a dataset's loop.

    Returns `None`, and does nothing, for any other loop. Its test must hold at first.
    """
    reads = [node for node in body.walk() if node.op.startswith("IteratorGetNext")]
    if len(reads) != 1 or body.nodes.get(reads[0].name) is not reads[0]:
        return None
    position = body.source(reads[0].inputs[0])
    if position not in body.unchanged or test.effects or "MakeIterator" in body.ops:
        return None
    handle = state[position]  # type: ignore[index]
    cursor = resources.read(handle)
    if cursor.has_next is not None:
        return None
    sequence, first = cursor.sequence, to_jax(cursor.index)

    def step(state: list[Any], i: Any) -> list[Any]:
        resources.write(handle, _Cursor(sequence, first + i, True))
        state = evaluator.call(body, state)
        resources.write(handle, cursor)
        if not tensors.same(evaluator.call(test, state)[0], np.array(True)):
            raise _EarlyExitError
        return state

    if grown := growth.of_loop(body):
        state = grown.reserve(state, sequence.capacity)
    flags = {i for i, x in enumerate(state) if tensors.same(x, np.array(True))}
    try:
        loop = nested_trace.Loop(step, state, body.unchanged | flags, writes=True)
    except _EarlyExitError:
        return None
    final = loop.fold(sequence.length - first, sequence.capacity)
    resources.write(handle, _Cursor(sequence, sequence.length, False))
    return final
