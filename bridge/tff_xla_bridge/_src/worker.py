"""The conversation with one worker process, and the record of what it holds."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_xla_bridge._src import caches, errors, leaves, passes, process, waiting, wire
from tff_xla_bridge._src.data import shipping

_COMPUTATIONS = 64


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of a context."""

    python: str
    threads: int
    strict: bool
    cache_bytes: int


class Computation:
    """What is worked out once about a computation."""

    def __init__(self, proto: Any) -> None:
        self.proto = proto
        serialized = proto.SerializeToString(deterministic=True)
        self.key = hashlib.sha256(serialized).hexdigest()

    @functools.cached_property
    def rereads(self) -> bool:
        return passes.rereads(self.proto)

    @functools.cached_property
    def rereads_its_own(self) -> bool:
        return passes.rereads_its_own(self.proto)


@dataclasses.dataclass
class Outcome:
    """The answer to a call."""

    atoms: list[Any]
    warnings: list[Warning]
    borrowed: list[str]  # Each leaf that ran here though it opens no data, and why.


class Worker:
    """Serves one call at a time. After an interrupted call it is no longer usable."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._process = process.Process(options.python)
        self._shipper = shipping.Shipper(options.cache_bytes)
        self._leaves = caches.Recent[dict[str, Callable[[], leaves.Leaf]]](
            _COMPUTATIONS
        )
        self._midway = False  # Whether what it holds, or expects next, is in doubt.

    @property
    def usable(self) -> bool:
        return self._process.usable

    def call(
        self,
        comp: Computation,
        atoms: list[Any],
        count: int,
        patience: waiting.Patience,
    ) -> Outcome:
        try:
            return self._call(comp, atoms, count, patience)
        finally:
            if self._midway:
                self._process.stop()

    def _call(
        self,
        comp: Computation,
        atoms: list[Any],
        count: int,
        patience: waiting.Patience,
    ) -> Outcome:
        shipment = self._read(comp, atoms, patience)
        self._midway = True
        call = {"kind": "call", "computation": comp.key, "count": count}
        call |= {"proto": None, "forget": [], **self._shipper.commit(shipment)}
        known = self._leaves.get(comp.key)
        if known is None:
            known = {}
            call["forget"] = self._leaves.put(comp.key, known)
            call["proto"] = np.frombuffer(comp.proto.SerializeToString(), np.uint8)
        borrowed: dict[str | None, None] = {}
        reply = self._process.exchange(call, patience)
        while reply["kind"] == "leaf":
            if "proto" in reply:
                load = functools.partial(leaves.Leaf, reply["proto"].tobytes())
                known[reply["leaf"]] = functools.cache(load)
            try:
                shipment = self._run_leaf(comp, known[reply["leaf"]](), reply, patience)
            except Exception:
                self._process.exchange({"kind": "abandon"}, patience)
                self._midway = False
                raise
            borrowed[reply["cause"]] = None
            answer = {"kind": "result", **self._shipper.commit(shipment)}
            reply = self._process.exchange(answer, patience)
        self._midway = False
        if reply["kind"] == "error":
            raise errors.from_worker(reply)
        warnings = list(map(errors.warning_from_worker, reply["warnings"]))
        return Outcome(reply["atoms"], warnings, list(filter(None, borrowed)))

    def _run_leaf(
        self,
        comp: Computation,
        leaf: leaves.Leaf,
        request: wire.Message,
        patience: waiting.Patience,
    ) -> shipping.Shipment:
        each = functools.partial(patience.map, threads=self._options.threads)
        atoms = leaf.answer(request, each)
        # Afterwards: a leaf that the argument made fail should raise its own error.
        if self._options.strict and request["cause"]:
            raise NotImplementedError(
                f"tff_xla cannot run {'; '.join(request['causes'])}. Without "
                "`strict=True`, that part runs in this process's TensorFlow."
            )
        return self._read(comp, atoms, patience)

    def _read(
        self, comp: Computation, atoms: list[Any], patience: waiting.Patience
    ) -> shipping.Shipment:
        shipment = self._shipper.read(atoms, patience, self._options.threads)
        if (shipment.redraws and comp.rereads) or comp.rereads_its_own:
            raise errors.NeedsNativeError(
                "a leaf goes over a shuffled or random dataset more than once, and "
                "would get the same each time; repeat it in the input pipeline instead"
            )
        return shipment


def default_threads() -> int:
    """Returns more than the cores, since reading also waits for disks."""
    return min(32, (os.cpu_count() or 1) + 2)
