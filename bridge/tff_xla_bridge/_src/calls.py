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
from typing import Any

import tensorflow_federated as tff

from tff_xla_bridge._src import arguments, errors, results, verifying, waiting, worker


class Caller:
    """Shares one worker among threads, and replaces it when it has gone."""

    def __init__(
        self, default_num_clients: int, options: worker.Options, verify: int
    ) -> None:
        self._verify = verify
        self._verified: collections.Counter[str] = collections.Counter()
        self._default_num_clients, self._options = default_num_clients, options
        self._worker = worker.Worker(options)
        self._turn = threading.Lock()
        # By identity: hashing a computation serialises it.
        self._computations: dict[int, tuple[worker.Computation, Any]] = {}
        self._warned: set[tuple[str, str]] = set()
        self._native: Any = None

    def call(
        self, comp: Any, arg: Any, patience: waiting.Patience
    ) -> tuple[Any, list[Warning]]:
        """Returns the result, and the warnings for `show`."""
        computation, signature = self._computation(comp), comp.type_signature
        try:
            result, found = self._on_worker(computation, signature, arg, patience)
        except errors.NeedsNativeError as error:
            cause = f"tff_xla cannot run this computation: {error}."
        else:
            if self._verified[computation.key] < self._verify:
                self._verified[computation.key] += 1
                on_native = functools.partial(self._on_native, comp, arg)
                found += verifying.compare(result, on_native, signature)
            return result, found
        remedy = "all of it runs on TFF's native runtime"
        if self._options.strict:
            raise NotImplementedError(f"{cause} Without `strict=True`, {remedy}.")
        result = self._on_native(comp, arg)
        return result, self._once(computation, "native", f"{cause} So {remedy}.")

    def _on_native(self, comp: Any, arg: Any) -> Any:
        self._native = (
            self._native
            or tff.backends.native.create_sync_local_cpp_execution_context(
                self._default_num_clients
            )
        )
        return self._native.invoke(comp, arg)

    def _on_worker(
        self,
        computation: worker.Computation,
        signature: Any,
        arg: Any,
        patience: waiting.Patience,
    ) -> tuple[Any, list[Warning]]:
        arguments.check_can_cross(signature.parameter)
        arguments.check_can_cross(signature.result)
        atoms, count = arguments.to_atoms(arg, signature.parameter)
        count = self._default_num_clients if count is None else count
        patience.until(lambda seconds: self._turn.acquire(timeout=seconds))
        try:
            if not self._worker.usable:
                self._worker = worker.Worker(self._options)
            outcome = self._worker.call(computation, atoms, count, patience)
        finally:
            self._turn.release()
        if outcome.borrowed:
            outcome.warnings += self._once(
                computation,
                "leaves",
                f"tff_xla cannot run {'; '.join(outcome.borrowed)}. That part runs in "
                "this process's TensorFlow, which is slower; the rest is compiled.",
            )
        return results.to_python(
            outcome.atoms, signature.result, count
        ), outcome.warnings

    def _computation(self, comp: Any) -> worker.Computation:
        key, known = id(comp), self._computations
        if key not in known:
            proto = tff.framework.serialize_computation(comp)
            watcher = weakref.ref(comp, lambda _: known.pop(key, None))
            known[key] = worker.Computation(proto), watcher
        return known[key][0]

    def _once(self, comp: worker.Computation, topic: str, text: str) -> list[Warning]:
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
