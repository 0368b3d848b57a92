"""The conversation with one worker process, and the record of what it holds."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable

import numpy as np
import tensorflow_federated as tff

from tff_xla_bridge._src import errors, process, wire
from tff_xla_bridge._src.caches import LRUCache
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data import rereading
from tff_xla_bridge._src.data.encoding import Encoder, FlatValue, Payload
from tff_xla_bridge._src.local_computations import LocalComputation

_COMPUTATIONS = 64  # How many the worker keeps.

# The worker's `result` message, and the fallbacks: each local computation that ran in
# this process though it opens no data, with the cause.
Reply = tuple[wire.Message, list[str]]
# The worker sends a local computation only once, so it is kept even if loading fails.
_Loaders = dict[str, Callable[[], LocalComputation]]


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of a context, checked and with their defaults filled in."""

    default_num_clients: int
    threads: int
    python: str
    strict: bool
    cache_bytes: int
    verify: int


class Computation:
    """What is worked out once about a computation, which it does not keep alive."""

    def __init__(self, comp: tff.Computation) -> None:
        self.signature = comp.type_signature
        self.proto = tff.framework.serialize_computation(comp)
        serialized = self.proto.SerializeToString(deterministic=True)
        self.key = hashlib.sha256(serialized).hexdigest()

    @functools.cached_property
    def rereads(self) -> bool:
        return rereading.rereads(self.proto)

    @functools.cached_property
    def rereads_its_own(self) -> bool:
        return rereading.rereads_its_own(self.proto)


class Worker:
    """Serves one call at a time. An interrupted call stops its process."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.process = process.Process(options.python)
        self._encoder = Encoder(options.cache_bytes, options.threads)
        self._computations = LRUCache[_Loaders](_COMPUTATIONS)  # Those that it has.
        self._midway = False  # Whether what it holds, or expects next, is in doubt.

    def call(
        self, comp: Computation, values: list[FlatValue], count: int, token: CancelToken
    ) -> Reply:
        """Reads the argument's data, and runs the computation for `count` clients."""
        argument = self._read(comp, values, token)
        try:
            self._midway = True
            call = {"kind": "call", "computation": comp.key, "count": count}
            call |= {"proto": None, "forget": [], **self._encoder.encode(argument)}
            return self._converse(comp, call, token)
        finally:
            if self._midway:
                self.process.stop()

    def _converse(
        self, comp: Computation, call: wire.Message, token: CancelToken
    ) -> Reply:
        """Sends the call, and answers the worker's requests until it has a result."""
        loaders = self._computations.get(comp.key)
        if loaders is None:
            loaders = {}
            call["forget"] = self._computations.put(comp.key, loaders)
            call["proto"] = np.frombuffer(comp.proto.SerializeToString(), np.uint8)
        causes: dict[str | None, None] = {}  # A set that keeps its order.
        reply = self.process.exchange(call, token)
        while reply["kind"] == "leaf":
            if "proto" in reply:
                load = functools.partial(LocalComputation, reply["proto"].tobytes())
                loaders[reply["leaf"]] = functools.cache(load)
            try:
                values = self._run_here(loaders[reply["leaf"]](), reply, token)
                result = self._read(comp, values, token)
            except Exception:
                self.process.exchange({"kind": "abandon"}, token)
                self._midway = False
                raise
            causes[reply["cause"]] = None
            answer = {"kind": "result", **self._encoder.encode(result)}
            reply = self.process.exchange(answer, token)
        self._midway = False
        if reply["kind"] == "error":
            raise errors.from_worker(reply)
        return reply, list(filter(None, causes))

    def _run_here(
        self, local_comp: LocalComputation, request: wire.Message, token: CancelToken
    ) -> list[FlatValue]:
        values = local_comp.answer(request, token, self._options.threads)
        # Only afterwards: if the argument is at fault, that error is the one to show.
        if self._options.strict and request["cause"]:
            raise NotImplementedError(
                f"tff_xla cannot run {'; '.join(request['causes'])}. Without "
                "`strict=True`, that part runs in this process's TensorFlow."
            )
        return values

    def _read(
        self, comp: Computation, values: list[FlatValue], token: CancelToken
    ) -> Payload:
        payload = self._encoder.read(values, token)
        redraws = any(reading.redraws for reading in payload.readings.values())
        if (redraws and comp.rereads) or comp.rereads_its_own:
            raise errors.NeedsNativeError(
                "a local computation goes over a shuffled or random dataset more than "
                "once, and would get the same each time; repeat it in the input "
                "pipeline instead"
            )
        return payload
