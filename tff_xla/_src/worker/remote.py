"""Leaves that the user's own TensorFlow runs."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import numpy as np

from tff_xla._src import compat, errors, local_computation, structures
from tff_xla._src.frontends import protos
from tff_xla._src.worker import values, wire

# Sends a request to the bridge, and returns the atoms, of these types, of its answer.
Ask = Callable[[wire.Message, Sequence[fl.Type]], list[Any]]

NOT_COMPILED = "it runs in the user's TensorFlow"
_CULPRIT = "_tff_xla_leaf"


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads the leaves of one plan, and leaves to the bridge what cannot run here."""

    ask: Ask
    failed: dict[str, str]  # Why each leaf that was tried here did not run.
    causes: list[str] = dataclasses.field(default_factory=list)

    def __call__(self, proto: Any) -> local_computation.LocalComputation:
        if not proto.HasField("tensorflow"):
            return protos.from_proto(proto)
        serialized = proto.SerializeToString(deterministic=True)
        key = hashlib.sha256(serialized).hexdigest()
        signature = fl.Type.from_proto(proto.type)
        try:
            local_comp = protos.from_proto(proto)
        except NotImplementedError as error:
            name, cause = "a leaf", str(error)
        else:
            name, cause = local_comp.name, self.failed.get(key, "")
            if local_comp.unsupported:
                cause = f"it uses {', '.join(sorted(local_comp.unsupported))}"
            if not cause and not _opens_data_by_name(signature):
                return dataclasses.replace(
                    local_comp, function=_blamed(local_comp, key)
                )
        request = {"kind": "leaf", "leaf": key, "cause": None, "causes": self.causes}
        if not _opens_data(signature):
            request["cause"] = f"{name} ({cause})"
            self.causes.append(f"{name} ({cause})")
        return _Remote(self.ask, request, serialized, signature).local_comp(name)


def culprit(error: BaseException | None) -> tuple[str, str] | None:
    """Returns the key of the leaf that raised `error`, and the cause in words."""
    while error is not None and not hasattr(error, _CULPRIT):
        error = error.__cause__
    if error is None or isinstance(error, errors.CheckError):
        return None
    words = [*str(error).splitlines()[:1], *getattr(error, "__notes__", [])[:1]]
    return getattr(error, _CULPRIT), " ".join(words) or type(error).__name__


def _blamed(
    local_comp: local_computation.LocalComputation, key: str
) -> Callable[..., Any]:
    opens_data = _opens_data(local_comp.signature)

    def run(flat_values: Sequence[Any]) -> Any:
        try:
            return local_comp.function(flat_values)
        except Exception as error:
            setattr(error, _CULPRIT, key)
            if opens_data and isinstance(error, errors.NotCompilableError):
                # TensorFlow reads it faster than the stepwise interpreter would.
                raise NotImplementedError(str(error)) from error
            raise

    return run


def _has_sequence(type_spec: fl.Type | None) -> bool:
    return any(isinstance(t, fl.SequenceType) for t in structures.flat_types(type_spec))


def _opens_data(signature: fl.FunctionType) -> bool:
    return _has_sequence(signature.result) and not _has_sequence(signature.parameter)


def _opens_data_by_name(signature: fl.FunctionType) -> bool:
    """XLA has no strings, so such a leaf would run stepwise here, with no cache."""
    return _opens_data(signature) and any(
        structures.dtype_of(type_spec).kind == "O"
        for type_spec in structures.flat_types(signature.parameter)
    )


class _Remote:
    def __init__(
        self, ask: Ask, request: wire.Message, proto: bytes, signature: fl.FunctionType
    ) -> None:
        self._ask, self._request, self._signature = ask, request, signature
        self._unsent = {"proto": np.frombuffer(proto, np.uint8)}

    def local_comp(self, name: str) -> local_computation.LocalComputation:
        return local_computation.LocalComputation(
            name, self._signature, self._once, for_clients=self._run
        )

    def _once(self, flat_values: Sequence[Any]) -> list[Any]:
        # Not by its arguments: they may all be known while it is traced.
        if compat.is_tracing():
            raise errors.NotCompilableError(NOT_COMPILED)
        return self._run(flat_values, None)

    def _run(self, flat_values: Sequence[Any], count: int | None) -> list[Any]:
        types = structures.flat_types(self._signature.parameter)
        encoded = list(map(values.encode, flat_values, types))
        request = {**self._request, **self._unsent, "count": count, "atoms": encoded}
        self._unsent = {}
        return self._ask(request, structures.flat_types(self._signature.result))
