"""One call, from the user's argument to the user's result."""

from __future__ import annotations

import collections
import functools
import os
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable

import tensorflow_federated as tff

from tff_xla_bridge._src import arguments, errors, results, verifying, worker
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.splitting.computations import Computation

Outcome = tuple[object, list[Warning]]  # A call's result, and the warnings for `show`.


class Caller:
    """Shares one worker among threads, and replaces it when it has gone."""

    def __init__(self, options: worker.Options) -> None:
        self._options = options
        self._worker = worker.Worker(options)
        self._turn = threading.Lock()
        # By identity, since hashing a computation serialises it. The weak reference
        # removes the entry when the computation is dropped.
        self._computations: dict[int, tuple[Computation, weakref.ref]] = {}
        self._verified = collections.Counter[str]()
        self._warned: set[tuple[str, str]] = set()

    def call(self, comp: tff.Computation, arg: object, token: CancelToken) -> Outcome:
        """Runs the call on the worker, or else on native."""
        computation = self._computation(comp)
        try:
            build, found = self._on_worker(computation, arg, token)
        except errors.NeedsNativeError as error:
            cause = f"tff_xla cannot run this computation: {error}."
        else:
            if self._verified[computation.key] < self._options.verify:
                self._verified[computation.key] += 1
                # A copy, since a pass over a dataset advances its seeded shuffles.
                found += verifying.compare(
                    build(), lambda: self._native.invoke(comp, arg), comp.type_signature
                )
            return build(), found
        remedy = "all of it runs on TFF's native runtime"
        if self._options.demand:
            raise NotImplementedError(
                f"{cause} Without {self._options.flag}, {remedy}."
            )
        result = self._native.invoke(comp, arg)
        return result, self._once(computation, "native", f"{cause} So {remedy}.")

    @functools.cached_property
    def _native(self) -> tff.framework.SyncContext:
        count = self._options.default_num_clients
        return tff.backends.native.create_sync_local_cpp_execution_context(count)

    def _on_worker(
        self, comp: Computation, arg: object, token: CancelToken
    ) -> tuple[Callable[[], object], list[Warning]]:
        arguments.check_can_be_sent(comp.signature.parameter)
        arguments.check_can_be_sent(comp.signature.result)
        values, count = arguments.flatten(arg, comp.signature.parameter)
        count = self._options.default_num_clients if count is None else count
        token.wait(lambda seconds: self._turn.acquire(timeout=seconds))
        try:
            if not self._worker.process.usable:
                self._worker = worker.Worker(self._options)
            reply, fallbacks = self._worker.call(comp, values, count, token)
        finally:
            self._turn.release()
        found = list(map(errors.warning_from_worker, reply["warnings"]))
        if fallbacks:
            text = (
                f"tff_xla cannot run {'; '.join(fallbacks)}. That part runs in this "
                "process's TensorFlow, at about native's speed; the rest is compiled."
            )
            found += self._once(comp, "local", text)
        values, result = reply["atoms"], comp.signature.result
        return functools.partial(results.to_python, values, result, count), found

    def _computation(self, comp: tff.Computation) -> Computation:
        key, known = id(comp), self._computations
        if key not in known:
            watcher = weakref.ref(comp, lambda _: known.pop(key, None))
            known[key] = Computation(comp), watcher
        return known[key][0]

    def _once(self, comp: Computation, topic: str, text: str) -> list[Warning]:
        """Returns a warning, unless the computation has had one on this topic."""
        if (comp.key, topic) in self._warned:
            return []
        self._warned.add((comp.key, topic))
        return [errors.FallbackWarning(text)]


def show(found: list[Warning]) -> None:
    """Issues warnings at the user's line, so it must run in the user's thread."""
    libraries = os.path.dirname(__file__), os.path.dirname(tff.__file__)
    for warning in found:
        frames = traceback.walk_stack(sys._getframe())
        ours = [frame.f_code.co_filename.startswith(libraries) for frame, _ in frames]
        warnings.warn(warning, stacklevel=1 + [*ours, False].index(False))
