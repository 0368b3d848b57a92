"""The context that runs a cohort in subrounds."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from typing import Any

import federated_language as fl
import jax
import numpy as np
from federated_language.common_libs import structure

from tff_xla._src import caches, structures
from tff_xla._src.client_data import arguments, bulk_convert, client_values, population
from tff_xla._src.compiler import mergeable_form, subrounds
from tff_xla._src.compiler.plan import Var
from tff_xla._src.contexts import thread_settings
from tff_xla._src.execution import error_context

_SLICEABLE = (np.ndarray, jax.Array, population.Cohort, client_values.ClientValues)


class ClientParts:
    """The values at the clients in an argument."""

    def __init__(self) -> None:
        self.count: int | None = None
        self.values: list[Any] = []

    def add(self, value: Any, member: fl.Type) -> Any:
        """Returns a value that can be sliced, or a `Struct` of them."""
        if isinstance(member, fl.StructType) and arguments.is_struct_of_stacks(
            value, member
        ):
            return self._add_fields(value, member)
        if isinstance(value, population.Population):
            value = value[:]
        if not isinstance(value, _SLICEABLE) or getattr(value, "shape", None) == ():
            value = bulk_convert.as_list(
                value, fl.FederatedType(member, fl.CLIENTS), keep=lambda x: x
            )
        self.count = arguments.agreed(self.count, len(value))
        return value

    def _add_fields(self, value: Any, type_spec: fl.Type) -> Any:
        if isinstance(value, arguments.WHOLE) or not isinstance(
            type_spec, fl.StructType
        ):
            return self.add(value, type_spec)
        pairs = zip(type_spec.items(), structures.fields(value, type_spec), strict=True)
        return structure.Struct([(n, self._add_fields(x, t)) for (n, t), x in pairs])

    def spans(self, most: int) -> list[range]:
        """Returns runs of nearly equal size: at least one, and no spare empty ones."""
        count = self.count or 0
        parts = max(min(most, count), 1)
        ends = [count * i // parts for i in range(parts + 1)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def select(self, span: range) -> list[Any]:
        """Returns the values for some of the clients."""
        return [_select(value, span) for value in self.values]


def _select(value: Any, span: range) -> Any:
    if isinstance(value, structure.Struct):
        fields = structure.to_elements(value)
        return structure.Struct([(name, _select(x, span)) for name, x in fields])
    return value[span.start : span.stop]


def divide(argument: Any, type_spec: fl.Type | None) -> tuple[list[Any], ClientParts]:
    """Returns the parts of an argument that all clients share, and the others."""
    shared, cohort = [], ClientParts()

    def sort(value: Any, part: fl.Type) -> None:
        if subrounds.is_per_client(part):
            cohort.values.append(cohort.add(value, part.member))
        else:
            shared.append(value)

    if type_spec is not None:
        with structures.inside("argument"):
            structures.flatten(argument, type_spec, sort)
    return shared, cohort


Env = dict[Var, Any]


class MergeableContext(fl.framework.SyncContext):
    """Gives each context one subround at a time, and merges them in client order."""

    def __init__(self, contexts: Sequence[Any], num_subrounds: int | None) -> None:
        self._contexts = list(contexts)
        if not self._contexts or not all(
            isinstance(context, fl.framework.AsyncContext) for context in self._contexts
        ):
            raise TypeError(
                f"Expected one or more async contexts, got {self._contexts}."
            )
        self._count = len(self._contexts) if num_subrounds is None else num_subrounds
        if self._count < 1:
            raise ValueError(
                f"`num_subrounds` must be at least 1, got {num_subrounds}."
            )
        self._compiled = caches.ByComputation(subrounds.Subrounds)

    def invoke(self, comp: Any, arg: Any = None) -> Any:
        if isinstance(comp, mergeable_form.MergeableCompForm):
            comp = comp._whole
        parts = self._compiled.get(comp)
        shared, cohort = divide(arg, parts.signature.parameter)
        values, count = _wait(lambda: self._run(parts, shared, cohort))
        return client_values.to_python(values, parts.signature.result, count)

    async def _run(
        self, parts: subrounds.Subrounds, shared: list[Any], cohort: ClientParts
    ) -> tuple[list[Any], int]:
        server, spans = self._contexts[0], cohort.spans(self._count)
        type_spec = parts.signature.parameter
        with error_context.fields(type_spec, per_client=False):
            env = await _call(server, parts.before, shared, {})

        async def first(context: Any, span: range) -> Env:
            with error_context.fields(type_spec, per_client=True):
                return await _call(context, parts.first, cohort.select(span), env)

        kept: dict[range, Env] = {}
        state = None
        async with contextlib.aclosing(self._each(spans, first)) as subround:
            async for span, made in subround:
                own = [(env | made)[var] for var in parts.state]
                state = await server.invoke(parts.merge, (state, own)) if kept else own
                kept[span] = {var: x for var, x in made.items() if var.per_client}
        env |= zip(parts.state, state or (), strict=True)
        env |= await _call(server, parts.after, (), env)

        def last(context: Any, span: range) -> Awaitable[Env]:
            counter = [()] * len(span) if parts.has_clients else ()
            return _call(context, parts.last, counter, env | kept[span])

        if parts.last.writes:
            async for span, made in self._each(spans, last):
                kept[span] |= made
        return await self._flat_values(parts, env, list(kept.values()), cohort)

    async def _flat_values(
        self,
        parts: subrounds.Subrounds,
        env: Env,
        kept: list[Env],
        cohort: ClientParts,
    ) -> tuple[list[Any], int]:
        """Returns the atoms of the result, and the number of clients."""
        count = cohort.count
        if count is None:  # It is the default of the context.
            count = len(await self._contexts[0].invoke(parts.census, None))
        values = []
        for var in parts.plan.outputs:
            if var.per_client:
                members = list(itertools.chain.from_iterable(own[var] for own in kept))
                values += arguments.flatten_argument(
                    members, fl.FederatedType(var.type, fl.CLIENTS)
                )[0]
            else:
                values += arguments.flatten_argument(env[var], var.type)[0]
        return values, count

    async def _each(
        self, spans: list[range], start: Callable[[Any, range], Awaitable[Env]]
    ) -> Any:
        """Yields the subrounds' results in order. Only one for each context is held."""
        running: collections.deque[tuple[range, asyncio.Future[Env]]] = (
            collections.deque()
        )
        turns = zip(spans, itertools.cycle(self._contexts))
        try:
            while True:
                for span, context in itertools.islice(
                    turns, len(self._contexts) - len(running)
                ):
                    running.append((span, asyncio.ensure_future(start(context, span))))
                if not running:
                    return
                span, task = running.popleft()
                try:
                    made = await task
                except Exception as error:
                    error_context.renumber(error, span)
                    raise
                yield span, made
        finally:
            for _, task in running:
                task.cancel()
            await asyncio.gather(*(task for _, task in running), return_exceptions=True)


async def _call(context: Any, part: subrounds.Part, own: Any, env: Env) -> Env:
    made = await context.invoke(part.computation, (own, [env[v] for v in part.reads]))
    return dict(zip(part.writes, made, strict=True))


def _wait(start: Callable[[], Any]) -> Any:
    """Runs a coroutine on a loop of its own, as the caller's may be running."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(start())
    run = thread_settings.with_current_settings(loop.run_until_complete)
    with contextlib.closing(loop), futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # After Ctrl-C.
