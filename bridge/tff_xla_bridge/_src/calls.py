"""One call, from the user's argument to the user's result."""

from __future__ import annotations

import collections
import functools
import sys
import textwrap
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable

import tensorflow_federated as tff

from tff_xla_bridge._src import (
    arguments,
    errors,
    results,
    sources,
    tally,
    verifying,
    wire,
    worker,
)
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.fallbacks import Fallback
from tff_xla_bridge._src.reusing.templates import Template

Outcome = tuple[object, list[Warning]]  # A call's result, and the warnings for `show`.

# Native with secure sums, which the worker has too. It is taken now, since the command
# replaces it.
_create_native = tff.backends.test.create_sync_test_cpp_execution_context
_IDLE = "`initialize` or the like, which would not repay it"
_ON_NATIVE = "on TFF's native runtime"


class Caller:
    """Shares one worker among threads, and replaces it when it has gone."""

    def __init__(self, options: worker.Options) -> None:
        self._options = options
        self._worker = worker.Worker(options)
        self._turn = threading.Lock()
        # By identity, since hashing a computation serialises it. The weak reference
        # removes the entry when the computation is dropped.
        self._computations: dict[int, tuple[Template, weakref.ref]] = {}
        self._verified = collections.Counter[str]()
        # What the tally calls each fallback that has had its warning, by the key of its
        # computation. `None` stands for the whole call.
        self._warned: dict[tuple[str, Fallback | None], str] = {}

    def call(self, comp: tff.Computation, arg: object, token: CancelToken) -> Outcome:
        """Runs the call on the worker, or else on native."""
        computation = self._computation(comp)
        try:
            build, reply = self._on_worker(computation, arg, token)
        except errors.NeedsNativeError as error:
            cause = f"tff_xla cannot run this computation: {error}."
        else:
            found = self._report(comp, computation, reply)
            if self._verified[computation.key] < self._options.verify:
                self._verified[computation.key] += 1
                # A copy, since a pass over a dataset advances its seeded shuffles.
                found += verifying.compare(
                    build(), lambda: self._native.invoke(comp, arg), comp.type_signature
                )
            return build(), found
        remedy = f"all of it runs {_ON_NATIVE}"
        if self._options.demand:
            raise NotImplementedError(
                f"{cause} Without {self._options.flag}, {remedy}."
            )
        result, found = self._native.invoke(comp, arg), []
        if (key := (computation.key, None)) not in self._warned:
            name = textwrap.shorten(str(comp.type_signature).replace(",", ", "), 60)
            self._warned[key] = f"the computation {name}, {_ON_NATIVE}"
            found.append(errors.FallbackWarning(f"{cause} So {remedy}."))
        tally.add([self._warned[key]])
        return result, found

    @functools.cached_property
    def _native(self) -> tff.framework.SyncContext:
        count = self._options.default_num_clients
        return _create_native(default_num_clients=count)

    def _on_worker(
        self, comp: Template, arg: object, token: CancelToken
    ) -> tuple[Callable[[], object], wire.Message]:
        arguments.check_can_be_sent(comp.signature.parameter)
        arguments.check_can_be_sent(comp.signature.result)
        values, count = arguments.flatten(arg, comp.signature.parameter)
        count = self._options.default_num_clients if count is None else count
        token.wait(lambda seconds: self._turn.acquire(timeout=seconds))
        try:
            if not self._worker.process.usable:
                self._worker = worker.Worker(self._options)
            reply = self._worker.call(comp, values, count, token)
        finally:
            self._turn.release()
        values, result = reply["atoms"], comp.signature.result
        return functools.partial(results.to_python, values, result, count), reply

    def _computation(self, comp: tff.Computation) -> Template:
        key, known = id(comp), self._computations
        if key not in known:
            watcher = weakref.ref(comp, lambda _: known.pop(key, None))
            known[key] = Template(comp), watcher
        return known[key][0]

    def _report(
        self, comp: tff.Computation, computation: Template, reply: wire.Message
    ) -> list[Warning]:
        """Counts a call and returns its warnings, or raises if it broke a demand."""
        parts, options = [Fallback(**x) for x in reply["fallbacks"]], self._options
        forbids = options.strict and not computation.running.makes_endless
        if refused := [
            part.describe(comp)[1]
            for part in parts
            if options.require_compiled or (forbids and part.kind == "refused")
        ]:
            lines = [f"{options.flag} refuses this call. Without it:", *refused]
            raise NotImplementedError("\n".join(lines))
        lines = []
        for part in parts:
            if (key := (computation.key, part)) not in self._warned:
                name, text = part.describe(comp)
                self._warned[key] = f"{name}, {part.place}"
                lines.append(text)
        names = [self._warned[computation.key, part] for part in parts]
        tally.add(names or [_IDLE] * reply["idle"])
        found = list(map(errors.warning_from_worker, reply["warnings"]))
        return [*found, errors.FallbackWarning("\n".join(lines))] if lines else found


def show(found: list[Warning]) -> None:
    """Issues warnings at the user's line, so it must run in the user's thread."""
    for warning in found:
        frames = traceback.walk_stack(sys._getframe())
        own = [sources.is_users(frame.f_globals.get("__name__")) for frame, _ in frames]
        warnings.warn(warning, stacklevel=1 + [*own, True].index(True))
