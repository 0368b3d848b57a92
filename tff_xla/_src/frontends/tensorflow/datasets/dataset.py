"""`Dataset`, which says how to produce its elements, and the functions it applies."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from tff_xla._src.base import compat, errors
from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.frontends.tensorflow.graph import Function
from tff_xla._src.frontends.tensorflow.interpreter import evaluator, nested_trace
from tff_xla._src.frontends.tensorflow.random import seeding
from tff_xla._src.frontends.tensorflow.values import Tensor, resources, tensors, to_jax
from tff_xla._src.passes import effects, padding
from tff_xla._src.values import sequences

Element = Sequence[Any]  # Flat, as TensorFlow's ops have it. It may hold datasets.
Stream = Iterator[Element]
MakeStream = Callable[[], Stream]
MakeIndexed = Callable[[], sequences.Indexed]
Step = Callable[[list[Any], Element], list[Any]]  # From a loop's state to the next.


class Cardinality(enum.Enum):
    """What TensorFlow can tell about a length without iterating."""

    KNOWN = 0
    INFINITE = -1
    UNKNOWN = -2


@dataclasses.dataclass(frozen=True)
class Consumer:
    """The body of a loop over a dataset. See `nested_trace.Loop` for the hints."""

    step: Step
    writes: bool
    constant: Collection[int] = ()
    goes_on: Callable[[list[Any]], Any] | None = None  # Ends the loop early.

    def after(self, count: int, step: Step, writes: bool) -> "Consumer":
        """Returns a consumer whose state is `count` values and then this one's."""
        goes_on = self.goes_on
        return Consumer(
            step,
            writes or self.writes,
            {count + i for i in self.constant},
            goes_on and (lambda state: goes_on(state[count:])),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Up to three ways to iterate, and what later transformations need to know."""

    indexed: MakeIndexed  # Starts an iteration while tracing.
    stream: MakeStream  # Starts an iteration stepwise.
    # While tracing, runs a consumer's loop with this dataset's work inside it. Unlike
    # `indexed`, that visits the elements in order, so it may keep state.
    fused: Callable[[Consumer, list[Any]], list[Any]] | None = None
    cardinality: Cardinality = Cardinality.KNOWN
    random: bool = False  # Evaluating an element again may give another.
    volatile: bool = False  # Calling `indexed` again may give another sequence.
    # Datasets with the same `rows` line up, so their batches have equal sizes.
    rows: object = dataclasses.field(default_factory=object)

    def derive(
        self, indexed: MakeIndexed, stream: MakeStream, **changes: Any
    ) -> "Dataset":
        """Returns a dataset of other rows, which inherits the rest."""
        fields = {"fused": None, "rows": object(), **changes}
        return dataclasses.replace(self, indexed=indexed, stream=stream, **fields)

    def repeatable(self) -> "Dataset":
        """Returns the dataset for code that evaluates an element more than once."""
        if not self.random:
            return self
        return self.derive(
            lambda: sequences.tabulate(self.indexed()).open(),
            self.stream,
            random=False,
            volatile=True,
        )

    def reduce(self, consumer: Consumer, state: list[Any]) -> list[Any]:
        """Returns the state after the consumer's loop."""
        if not compat.is_tracing():
            for element in self.stream():
                state = consumer.step(state, element)
            return state
        if self.fused:
            return self.fused(consumer, state)
        sequence = self.indexed()
        if sequence.capacity == 0:
            return state

        def step(state: list[Any], i: Any) -> list[Any]:
            element = list(sequence.element(i))
            return nested_trace.call_padded(
                lambda x: consumer.step(state, x), element, state
            )

        loop = nested_trace.Loop(step, state, consumer.constant, consumer.writes)
        if (goes_on := consumer.goes_on) is None:
            return loop.fold(sequence.length, sequence.capacity)
        return loop.run_while(
            lambda state, i: jnp.logical_and(i < sequence.length, goes_on(state))
        )


def stepwise_only(what: str) -> MakeIndexed:
    """Returns the `indexed` of a dataset that XLA cannot have."""

    def refuse() -> sequences.Indexed:
        raise errors.NotCompilableError(f"it iterates over {what}")

    return refuse


def listed(elements: Sequence[Element]) -> Dataset:
    """Returns the dataset of concrete elements."""
    return Dataset(stepwise_only("strings"), lambda: iter(elements))


class Closure:
    """A function of a dataset op, with the arguments that it captured."""

    def __init__(self, function: Function, captured: Sequence[object]) -> None:
        self._function, self._captured = function, captured
        self.writes = resources.may_write(function)
        self.random = any(map(is_random, function.ops))

    def __call__(self, *args: object) -> list[Any]:
        with resources.at(seeding.DATASETS):
            return evaluator.call(self._function, [*args, *self._captured])

    def pure(
        self, args: Element, finish: Callable[[list[Any]], Any] | None = None
    ) -> PyTree:
        """Calls it on arrays that may be padded, where the heap cannot be carried."""
        if self.writes:
            raise errors.NotCompilableError("a dataset's function changes a variable")

        def call(args: Element) -> PyTree:
            with resources.using(dict(resources.current())):
                return (finish or arrays)(self(*args))

        return padding.call(call, args)


def arrays(element: Element) -> tuple[Any, ...]:
    """Returns an element as an `Indexed` has it."""
    return tuple(x if padding.is_padded(x) else to_jax(x) for x in element)


def is_random(op: str) -> bool:
    """Tells whether the op may give another result each time."""
    words = ("Random", "Truncated", "Multinomial", "Sampler", "Shuffle", "Timestamp")
    return not op.startswith("Stateless") and any(word in op for word in words)


def require(x: Tensor, test: Callable[[Array], Array], message: str) -> None:
    """Checks a setting of a dataset, which may be known only at run time."""
    effects.check(test(tensors.concrete(x)), message)
