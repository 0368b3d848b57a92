"""Answers the bridge's calls, one at a time."""

import contextlib
import traceback
from collections.abc import Sequence
from typing import IO

import federated_language as fl

from tff_xla._src.base import errors
from tff_xla._src.runtime.client_data.per_client import PlanValue
from tff_xla._src.runtime.devices import meshes
from tff_xla._src.values import structures
from tff_xla._src.worker import computations, values, wire


class _Abandoned(BaseException):
    """The bridge gave up the call.

    It is not an `Exception`, so that it is not taken for a local computation's failure.
    """


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Returns when the bridge closes its end. Raises `wire.CorruptError`."""
    server = _Server(requests, replies)
    with contextlib.suppress(EOFError, BrokenPipeError):
        replies.write(wire.GREETING)
        replies.flush()
        while True:
            wire.send(replies, server.answer(wire.receive(requests)))


class _Server:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies
        self._devices = meshes.choose(None, None)
        self._decoder = values.Decoder(self._read)
        self._computations: dict[str, computations.Computation] = {}

    def answer(self, call: wire.Message) -> wire.Message:
        try:
            result, warnings = self._run(call)
        except wire.CorruptError:
            raise
        except (Exception, _Abandoned) as error:
            return {
                "kind": "error",
                "types": _class_names(error),
                "text": "\n".join([str(error), *getattr(error, "__notes__", [])]),
                "traceback": "".join(traceback.format_exception(error)),
            }
        shown = [{"types": _class_names(w), "text": str(w)} for w in warnings]
        return {"kind": "result", **result, "warnings": shown}

    def _run(self, call: wire.Message) -> computations.Result:
        for key in call["forget"]:
            self._computations.pop(key, None)
        with self._decoder.updated(call):
            if call["proto"] is not None:
                self._computations[call["computation"]] = computations.Computation(
                    call["proto"].tobytes(), self._devices, self._ask, call["demand"]
                )
            computation = self._computations[call["computation"]]
            types = structures.flat_types(computation.signature.parameter)
            flat_values = self._decoder.decode(call["atoms"], types, call["count"])
        return computation.run(
            flat_values, call["count"], "unread" in call, call["build"]
        )

    def _ask(
        self, request: wire.Message, types: Sequence[fl.Type], count: int | None
    ) -> list[PlanValue]:
        wire.send(self._replies, request)
        answer = wire.receive(self._requests)
        if answer["kind"] == "abandon":
            raise _Abandoned
        if answer["kind"] == "failed":
            raise errors.FailedElsewhereError
        with self._decoder.updated(answer):
            return self._decoder.decode(answer["atoms"], types, count)

    def _read(self, number: int, type_spec: fl.Type, count: int | None) -> PlanValue:
        return self._ask({"kind": "read", "held": number}, [type_spec], count)[0]


def _class_names(problem: object) -> list[str]:
    """Names the classes, so that the bridge can pick the first that it has too."""
    return [cls.__name__ for cls in type(problem).__mro__]
