"""The three kinds of compiler pass, and the pipeline that applies a list of them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays, Jaxpr
from tff_xla._src.passes.graph import Graph


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """A faster form that some code can choose as it traces, by `Pipeline.use`."""

    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite(Pass):
    """Computes single equations by other operations.

    `rules` are by the name of a primitive. Each takes its operands and its parameters,
    and returns its one result, or `None` to leave the equation as it is.
    """

    rules: Mapping[str, Callable[..., jax.Array | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class GraphPass(Pass):
    """Edits the graph of a jaxpr, and so may replace several equations at once.

    `apply` gets the client's jaxpr and the body of each loop or branch, from the
    outside in, but only those with an equation that it `wants`, at any depth.
    """

    apply: Callable[[Graph], None]
    wants: Callable[[core.JaxprEqn], bool]


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lets a pass broadcast and mix dtypes, even if the user's settings forbid it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


class Pipeline:
    """Applies passes to one program, and records which of them changed it."""

    def __init__(self, passes: Iterable[Pass] = ()) -> None:
        self.passes = tuple(passes)
        self.changed: set[str] = set()
        self._rewrites = [p for p in self.passes if isinstance(p, Rewrite)]
        self._graph_passes = [p for p in self.passes if isinstance(p, GraphPass)]
        self._rewritten = {name for p in self._rewrites for name in p.rules}
        self._tests = {p.wants for p in self._graph_passes}

    def only(self, keep: Callable[[Pass], bool]) -> "Pipeline":
        """Returns some of the passes, for the same program."""
        part = Pipeline(filter(keep, self.passes))
        part.changed = self.changed
        return part

    def use(self, each: Pass) -> bool:
        """Tells whether a pass is on, and if so records it. So ask this last."""
        if each in self.passes:
            self.changed.add(each.name)
        return each in self.passes

    def evaluate(
        self, jaxpr: Jaxpr, args: Sequence[Any], consts: Sequence[Any] | None = None
    ) -> Arrays:
        """Returns the results of `jaxpr`, after its graph passes and its rewrites."""
        met = {test for test in self._tests if any(map(test, jaxprs.walk(jaxpr)))}
        if not met:
            return jaxprs.interpret(jaxpr, args, self.rule, consts)
        graph = Graph(jaxpr, args, consts)
        for each in self._graph_passes:
            if each.wants in met:
                before = graph.contents()
                each.apply(graph)
                if graph.contents() != before:
                    self.use(each)
        return graph.evaluate(self.rule)

    def rule(self, eqn: core.JaxprEqn, args: Arrays) -> Sequence[jax.Array]:
        """Evaluates one equation. It is a rule for `jaxprs.interpret`."""
        if eqn.primitive.name in self._rewritten and all(map(np.size, args)):
            return self._rewrite(eqn, args)
        if (self._rewritten or self._tests) and any(
            map(self.wants, jaxprs.nested(eqn))
        ):
            return jaxprs.descend(eqn, args, self.evaluate)
        return jaxprs.bind(eqn, args)

    def wants(self, eqn: core.JaxprEqn) -> bool:
        """Tells whether any of the passes would look at an equation."""
        return eqn.primitive.name in self._rewritten or any(t(eqn) for t in self._tests)

    def _rewrite(self, eqn: core.JaxprEqn, args: Arrays) -> Sequence[jax.Array]:
        with standard_promotion():
            for each in self._rewrites:
                rule = each.rules.get(eqn.primitive.name)
                # A literal may be a Python number.
                result = rule(*map(jnp.asarray, args), **eqn.params) if rule else None
                if result is not None:
                    self.use(each)
                    return [result]
        return jaxprs.bind(eqn, args)
