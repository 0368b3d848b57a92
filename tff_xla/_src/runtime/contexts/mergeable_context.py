"""The context that runs a cohort in subrounds, and merges their aggregates."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from concurrent import futures
from typing import Any, TypeVar

import federated_language as fl
import jax
import numpy as np
from federated_language.common_libs import structure
from federated_language.framework import AsyncContext

from tff_xla._src.base import caches
from tff_xla._src.base.types import PyTree
from tff_xla._src.compiler.planning import mergeable_form, subrounds
from tff_xla._src.compiler.planning.plan import Var
from tff_xla._src.compiler.planning.subrounds import Subrounds
from tff_xla._src.runtime.client_data import arguments, client_values
from tff_xla._src.runtime.client_data.per_client import PlanValue
from tff_xla._src.runtime.contexts import thread_settings
from tff_xla._src.runtime.execution import error_context
from tff_xla._src.values import structures

T = TypeVar("T")
Env = dict[Var, PyTree]  # Each variable's value, as a context returned it.


class _Divided(arguments.ConcreteReader):
    """An argument, divided into what all clients share and what each subround slices.

    Nothing is converted here, so a subround's data are read only when it runs.
    """

    def __init__(self) -> None:
        self.shared: list[object] = []
        self._sliced: list[object] = []  # Each can be sliced, or is a `Struct` of such.

    def read_part(self, value: object, type_spec: fl.Type) -> None:
        if subrounds.is_per_client(type_spec):
            self.read_clients(value, type_spec.member)
        else:
            self.shared.append(value)

    def read_fields(self, value: object, member: fl.StructType) -> None:
        start = len(self._sliced)
        super().read_fields(value, member)
        # A struct of lists would be read as one entry for each client, so use arrays.
        fields = [
            np.fromiter(x, object) if isinstance(x, list) else x
            for x in self._sliced[start:]
        ]
        names = structure.name_list_with_nones(member)
        self._sliced[start:] = [structure.Struct(list(zip(names, fields, strict=True)))]

    def add_held(self, value: arguments.Held, member: fl.Type) -> int:
        self._sliced.append(value[:])  # A cohort is sliced by position, never by id.
        return len(value)

    def add_stack(self, value: object, member: fl.Type) -> int:
        return self.add_list(value, member)

    def add_list(self, value: object, member: fl.Type) -> int:
        if not (isinstance(value, np.ndarray | jax.Array) and value.ndim):
            value = arguments.list_clients(value, member, keep=lambda x: x)
        self._sliced.append(value)
        return len(value)

    def spans(self, most: int) -> list[range]:
        """Returns runs of nearly equal size: at least one, and no spare empty ones."""
        count = self.count or 0
        parts = max(min(most, count), 1)
        ends = [count * i // parts for i in range(parts + 1)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def select(self, span: range) -> list[object]:
        """Returns the values for some of the clients."""
        return [_select(value, span) for value in self._sliced]


def _select(value: Any, span: range) -> object:
    if isinstance(value, structure.Struct):
        fields = structure.to_elements(value)
        return structure.Struct([(name, _select(x, span)) for name, x in fields])
    return value[span.start : span.stop]


class MergeableContext(fl.framework.SyncContext):
    """Gives each context one subround at a time, and merges them in client order."""

    def __init__(
        self, contexts: Sequence[AsyncContext], num_subrounds: int | None
    ) -> None:
        self._contexts = contexts = list(contexts)
        if not contexts or not all(isinstance(x, AsyncContext) for x in contexts):
            raise TypeError(f"Expected one or more async contexts, got {contexts}.")
        self._count = len(contexts) if num_subrounds is None else num_subrounds
        if self._count < 1:
            raise ValueError(
                f"`num_subrounds` must be at least 1, got {num_subrounds}."
            )
        self._compiled = caches.ByOwner[Subrounds]()

    def invoke(self, comp: fl.Computation, arg: object = None) -> PyTree:
        if isinstance(comp, mergeable_form.MergeableCompForm):
            comp = comp._whole
        parts, divided = self._compiled.get(comp, lambda: Subrounds(comp)), _Divided()
        with structures.inside("argument"):
            divided.read(arg, parts.signature.parameter)
        values, count = _wait(lambda: self._run(parts, divided))
        return client_values.to_python(values, parts.signature.result, count)

    async def _run(
        self, parts: Subrounds, arg: _Divided
    ) -> tuple[list[PlanValue], int]:
        """Returns the flat values of the result, and the number of clients."""
        server, spans = self._contexts[0], arg.spans(self._count)
        type_spec = parts.signature.parameter
        with error_context.fields(type_spec, per_client=False):
            env = await _call(server, parts.before, arg.shared, {})

        async def first(context: AsyncContext, span: range) -> Env:
            with error_context.fields(type_spec, per_client=True):
                return await _call(context, parts.first, arg.select(span), env)

        kept: dict[range, Env] = {}  # The client values that each subround leaves.
        state = None
        async with contextlib.aclosing(self._each(spans, first)) as subround:
            async for span, made in subround:
                own = [(env | made)[var] for var in parts.state]
                state = await server.invoke(parts.merge, (state, own)) if kept else own
                kept[span] = {var: x for var, x in made.items() if var.per_client}
        env |= zip(parts.state, state or (), strict=True)
        env |= await _call(server, parts.after, (), env)

        def last(context: AsyncContext, span: range) -> Awaitable[Env]:
            counter = [()] * len(span) if parts.has_clients else ()
            return _call(context, parts.last, counter, env | kept[span])

        if parts.last.writes:
            async for span, made in self._each(spans, last):
                kept[span] |= made
        count = arg.count
        if count is None:  # No argument tells it, so ask the context for its default.
            count = len(await server.invoke(parts.census, None))
        return _outputs(parts, env, list(kept.values())), count

    async def _each(
        self, spans: list[range], start: Callable[[AsyncContext, range], Awaitable[Env]]
    ) -> AsyncGenerator[tuple[range, Env], None]:
        """Yields the subrounds' results in order. Only one for each context is held."""
        running = collections.deque[tuple[range, asyncio.Future[Env]]]()
        turns = zip(spans, itertools.cycle(self._contexts))
        try:
            while True:
                idle = len(self._contexts) - len(running)
                for span, context in itertools.islice(turns, idle):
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


async def _call(
    context: AsyncContext, part: subrounds.Part, own: object, env: Env
) -> Env:
    made = await context.invoke(part.computation, (own, [env[v] for v in part.reads]))
    return dict(zip(part.writes, made, strict=True))


def _outputs(parts: Subrounds, env: Env, kept: list[Env]) -> list[PlanValue]:
    """Returns the result's flat values, with the clients of all subrounds joined."""
    reader = arguments.ConcreteReader()
    for var in parts.plan.outputs:
        if var.per_client:
            reader.add_list([x for own in kept for x in own[var]], var.type)
        else:
            reader.read(env[var], var.type)
    return reader.flat_values


def _wait(start: Callable[[], Coroutine[None, None, T]]) -> T:
    """Runs a coroutine on a loop of its own, as the caller's may be running."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(start())
    run = thread_settings.with_current_settings(loop.run_until_complete)
    with contextlib.closing(loop), futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # After Ctrl-C.
