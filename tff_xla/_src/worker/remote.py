"""Local computations that the bridge runs for us, in the user's own TensorFlow."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import numpy as np
from federated_language.proto import computation_pb2

from tff_xla._src.base import compat, errors
from tff_xla._src.frontends import protos
from tff_xla._src.frontends.local_computation import DatasetUse, LocalComputation
from tff_xla._src.runtime.client_data import pending
from tff_xla._src.runtime.client_data.per_client import PlanValue
from tff_xla._src.runtime.execution import debug_nans
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import FlatValue
from tff_xla._src.worker import fallbacks, values, wire

# Sends a request to the bridge, and returns its answer as flat values of these types.
# They are `PerClient` only if there is a number of clients.
Ask = Callable[[wire.Message, Sequence[fl.Type], int | None], list[Any]]
Run = Callable[[Sequence[Any], int | None], list[Any]]

_ORIGIN = "_tff_xla_origin"  # On an error, the key of the local computation it is from.


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads the local computations of one plan, and decides where each one runs."""

    ask: Ask
    noted: fallbacks.Fallbacks
    failed: dict[str, str]  # For the key of each one that was tried here, the cause.
    compiles: bool = True  # If not, all of them run in the bridge,
    checks: bool = True  # and they need not even be parsed here.
    is_trial: bool = False  # Whether TensorFlow's errors are left to a compiled plan.

    def __call__(self, proto: computation_pb2.Computation) -> LocalComputation:
        local_comp = self._read(proto)
        self.noted.numbers[local_comp] = proto.tensorflow.cache_key.id
        return local_comp

    def _read(self, proto: computation_pb2.Computation) -> LocalComputation:
        if not proto.HasField("tensorflow"):
            return protos.from_proto(proto)
        serialized = proto.SerializeToString(deterministic=True)
        key = hashlib.sha256(serialized).hexdigest()
        signature = fl.Type.from_proto(proto.type)
        request: wire.Message = {"kind": "leaf", "leaf": key, "number": 0}
        ask = self._in_bridge(signature, request, serialized)
        name, cause, number = "a local computation", "", proto.tensorflow.cache_key.id
        if (mark := proto.tensorflow.graph_def.type_url).startswith(wire.KEPT):
            cause = mark.removeprefix(wire.KEPT)
        elif self.checks:
            try:
                local_comp = protos.from_proto(proto)
            except NotImplementedError as error:
                cause = str(error)
            else:
                name, cause = local_comp.name, self.failed.get(key, "")
                if local_comp.unsupported:
                    cause = f"it uses {', '.join(sorted(local_comp.unsupported))}"
                if self.compiles and not cause and not _opens_data_by_name(signature):
                    request |= {"optional": True, "number": number}
                    return _with_fallback(_marking_errors(local_comp, key), ask)
        is_fallback = cause and not _opens_data(signature)  # TensorFlow's job anyway.
        if is_fallback:
            request["number"] = number
        elif self.is_trial:
            request["optional"] = True

        def run(inputs: Sequence[PlanValue], count: int | None) -> list[Any]:
            if is_fallback:
                self.noted.note_refused(name, number, cause, count is not None)
            return ask(inputs, count)

        def run_once(inputs: Sequence[FlatValue]) -> list[Any]:
            # The inputs cannot tell us this: inside a trace they may all be concrete.
            if compat.is_tracing():
                raise errors.NotCompilableError(fallbacks.IN_BRIDGE)
            return list(map(pending.read, run(inputs, None)))

        return LocalComputation(
            name, signature, run_once, elsewhere=run, is_remote=True
        )

    def _in_bridge(
        self, signature: fl.FunctionType, request: wire.Message, proto: bytes
    ) -> Run:
        unsent = {"proto": np.frombuffer(proto, np.uint8)}  # The bridge keeps it.

        def run(inputs: Sequence[PlanValue], count: int | None) -> list[Any]:
            types = structures.flat_types(signature.parameter)
            encoded = list(map(values.encode, inputs, types))
            message = {**request, **unsent, "count": count, "atoms": encoded}
            unsent.clear()
            return self.ask(message, structures.flat_types(signature.result), count)

        return run


def _with_fallback(local_comp: LocalComputation, run: Run) -> LocalComputation:
    """Leaves it to TensorFlow when it is not traced: op by op it is much slower here.

    If TensorFlow fails it runs here after all, so that its errors are always ours.
    """
    if debug_nans.wanted():
        return local_comp

    def function(inputs: Sequence[FlatValue]) -> Sequence[Any]:
        if not compat.is_tracing():
            with contextlib.suppress(errors.FailedElsewhereError):
                return list(map(pending.read, run(inputs, None)))
        return local_comp.function(inputs)

    def elsewhere(inputs: Sequence[Any], count: int | None) -> list[Any]:
        if count == 0:
            raise errors.FailedElsewhereError  # There is nothing to run.
        return run(inputs, count)

    return dataclasses.replace(local_comp, function=function, elsewhere=elsewhere)


def origin_of(error: BaseException | None) -> tuple[str, str] | None:
    """Returns the key of the local computation that raised `error`, and the cause."""
    while error is not None and not hasattr(error, _ORIGIN):
        error = error.__cause__
    # A failed check is the program's own answer, and would fail in TensorFlow too.
    if error is None or isinstance(error, errors.CheckError):
        return None
    words = [*str(error).splitlines()[:1], *getattr(error, "__notes__", [])[:1]]
    return getattr(error, _ORIGIN), " ".join(words) or type(error).__name__


def _marking_errors(local_comp: LocalComputation, key: str) -> LocalComputation:
    """Returns a copy whose errors `origin_of` can trace back to it."""
    opens_data = _opens_data(local_comp.signature)

    def run(inputs: Sequence[FlatValue]) -> Sequence[FlatValue]:
        try:
            return local_comp.function(inputs)
        except Exception as error:
            setattr(error, _ORIGIN, key)
            if opens_data and isinstance(error, errors.NotCompilableError):
                # TensorFlow reads it faster than the stepwise interpreter would.
                raise NotImplementedError(str(error)) from error
            raise

    # The bridge itself sees to it that each pass over a dataset draws anew.
    return dataclasses.replace(local_comp, function=run, datasets=DatasetUse())


def has_sequence(type_spec: fl.Type | None) -> bool:
    return any(isinstance(t, fl.SequenceType) for t in structures.flat_types(type_spec))


def _opens_data(signature: fl.FunctionType) -> bool:
    return has_sequence(signature.result) and not has_sequence(signature.parameter)


def _opens_data_by_name(signature: fl.FunctionType) -> bool:
    """XLA has no strings, so this would run stepwise here, and without a cache."""
    types = structures.flat_types(signature.parameter)
    return _opens_data(signature) and any(map(structures.has_text, types))
