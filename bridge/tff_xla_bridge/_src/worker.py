"""The conversation with one worker process, and the record of what it holds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Optional

import numpy as np
import tensorflow as tf
from tensorflow_federated.proto.v0.computation_pb2 import Computation as Proto

from tff_xla_bridge._src import errors, local_computations, process, wire
from tff_xla_bridge._src.caches import LRUCache
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data.encoding import Encoder, FlatValue, Held
from tff_xla_bridge._src.data.sequences import Passes
from tff_xla_bridge._src.reusing.templates import Template, WorseError
from tff_xla_bridge._src.splitting import computations, names
from tff_xla_bridge._src.splitting.computations import Computation

_COMPUTATIONS = 64  # How many the worker keeps.

# Runs a local computation on flat values, for a number of clients or for `None`.
# The string names the build of the user's computation.
_Run = Callable[
    [list[FlatValue], Optional[int], CancelToken, int, str], list[FlatValue]
]
# The worker sends a local computation only once, so it is kept even if loading fails.
_Loaders = dict[str, Callable[[], _Run]]


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of a context, checked and with their defaults filled in."""

    default_num_clients: int
    threads: int
    python: str
    strict: bool
    cache_bytes: int
    verify: int
    require_compiled: bool

    @property
    def demand(self) -> str | None:
        """How much of a computation has to be compiled, in the worker's words."""
        return (
            "compiled" if self.require_compiled else "strict" if self.strict else None
        )

    @property
    def flag(self) -> str:
        """The argument that forbids a fallback."""
        return "`require_compiled=True`" if self.require_compiled else "`strict=True`"


class Worker:
    """Serves one call at a time. A call that is interrupted while it works stops it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.process = process.Process(options.python)
        self._encoder = Encoder(options.cache_bytes, options.threads)
        self._computations = LRUCache[tuple[Template, _Loaders]](_COMPUTATIONS)
        self._known = local_computations.Known(options.cache_bytes // 4)
        self._midway = False  # Whether what it holds, or expects next, is in doubt.

    def call(
        self, build: Template, values: list[FlatValue], count: int, token: CancelToken
    ) -> wire.Message:
        """Runs the computation for `count` clients, and returns the `result`."""
        while True:
            build.choose([comp for comp, _ in self._computations.values()])
            comp, arguments = build.running, values + build.constants
            try:
                try:
                    return self._converse(comp, build.key, arguments, count, token)
                except Computation.LESSONS as lesson:
                    comp.learn(lesson)
            except (WorseError, errors.NeedsNativeError):
                if not comp.lifted:
                    raise
                build.give_up()
            finally:
                if self._midway:
                    self.process.stop()

    def _converse(
        self,
        comp: Template,
        build: str,
        values: list[FlatValue],
        count: int,
        token: CancelToken,
    ) -> wire.Message:
        """Sends the call, and answers the worker's requests until it has a result."""
        held = Held()
        call = {"kind": "call", "count": count, "demand": self._options.demand}
        call |= {"proto": None, "forget": [], "build": build, **held.encode(values)}
        if entry := self._computations.get(comp.version):
            _, loaders = entry
        else:
            loaders = {}
            call["proto"] = np.frombuffer(comp.proto().SerializeToString(), np.uint8)
            call["forget"] = self._computations.put(comp.version, (comp, loaders))
        if comp.returns_pipelines:
            call["unread"] = True
        self._midway = True
        reply = self.process.exchange({**call, "computation": comp.version}, token)
        while reply["kind"] in ("leaf", "read"):
            try:
                if reply["kind"] == "read":
                    answer = self._read(comp, held.decode(reply), token)
                else:
                    answer = self._run_here(comp, build, loaders, held, reply, token)
            except BaseException:  # The worker is idle, so even Ctrl-C can spare it.
                self.process.exchange({"kind": "abandon"}, CancelToken())
                self._midway = False
                raise
            reply = self.process.exchange(answer(), token)
        self._midway = False
        if reply["kind"] == "error":
            raise errors.from_worker(reply)
        reply["atoms"] = list(map(held.decode, reply["atoms"]))
        return reply

    def _read(
        self, comp: Computation, value: FlatValue, token: CancelToken
    ) -> Callable[[], wire.Message]:
        """Reads a sequence. Once the answer has been made, it must be sent."""
        payload = self._encoder.read(value, token, comp.check_passes)
        if any(reading.redraws for reading in payload.readings.values()):
            comp.check_passes()
        return lambda: {"kind": "result", **self._encoder.encode(payload)}

    def _run_here(
        self,
        comp: Template,
        build: str,
        loaders: _Loaders,
        held: Held,
        request: wire.Message,
        token: CancelToken,
    ) -> Callable[[], wire.Message]:
        key = request["leaf"]
        if "proto" in request:
            proto = Proto.FromString(request["proto"].tobytes())
            load = functools.partial(_load, proto, key, comp.passes, self._known)
            loaders[key] = functools.cache(load)
        if request["number"]:
            comp.note_not_compiled(request["number"])
        # The worker can run an optional one by itself, and then explains the failure.
        with contextlib.suppress(*[tf.errors.OpError] * ("optional" in request)):
            inputs = list(map(held.decode, request["atoms"]))
            values = loaders[key]()(
                inputs, request["count"], token, self._options.threads, build
            )
            return lambda: {"kind": "result", **held.encode(values)}
        return lambda: {"kind": "failed"}


def _load(
    proto: Proto, key: str, passes: dict[bytes, Passes], known: local_computations.Known
) -> _Run:
    graph = proto.tensorflow.graph_def
    if graph.type_url.startswith(computations.REST):  # It was not compiled after all.
        raise errors.UnsplittableError(graph.type_url.removeprefix(computations.REST))
    if graph.value.startswith(computations.PASSES):
        return local_computations.PassesOf(proto, passes[graph.value]).answer
    run = local_computations.LocalComputation(proto, key, known).answer
    return names.as_front(run) if proto.tensorflow.initialize_op == names.START else run
