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

    def __call__(self, proto: Any) -> local_computation.Leaf:
        if not proto.HasField("tensorflow"):
            return protos.from_proto(proto)
        serialized = proto.SerializeToString(deterministic=True)
        key = hashlib.sha256(serialized).hexdigest()
        signature = fl.Type.from_proto(proto.type)
        try:
            leaf = protos.from_proto(proto)
        except NotImplementedError as error:
            name, cause = "a leaf", str(error)
        else:
            name, cause = leaf.name, self.failed.get(key, "")
            if leaf.unsupported:
                cause = f"it uses {', '.join(sorted(leaf.unsupported))}"
            if not cause and not _opens_data_by_name(signature):
                return dataclasses.replace(leaf, function=_blamed(leaf, key))
        request = {"kind": "leaf", "leaf": key, "cause": None, "causes": self.causes}
        if not _opens_data(signature):
            request["cause"] = f"{name} ({cause})"
            self.causes.append(f"{name} ({cause})")
        return _Remote(self.ask, request, serialized, signature).leaf(name)


def culprit(error: BaseException | None) -> tuple[str, str] | None:
    """Returns the key of the leaf that raised `error`, and the cause in words."""
    while error is not None and not hasattr(error, _CULPRIT):
        error = error.__cause__
    if error is None or isinstance(error, errors.CheckError):
        return None
    words = [*str(error).splitlines()[:1], *getattr(error, "__notes__", [])[:1]]
    return getattr(error, _CULPRIT), " ".join(words) or type(error).__name__


def _blamed(leaf: local_computation.Leaf, key: str) -> Callable[..., Any]:
    opens_data = _opens_data(leaf.signature)

    def run(atoms: Sequence[Any]) -> Any:
        try:
            return leaf.function(atoms)
        except Exception as error:
            setattr(error, _CULPRIT, key)
            if opens_data and isinstance(error, errors.NotCompilableError):
                # TensorFlow reads it faster than the stepwise interpreter would.
                raise NotImplementedError(str(error)) from error
            raise

    return run


def _has_sequence(spec: fl.Type | None) -> bool:
    return any(isinstance(t, fl.SequenceType) for t in structures.atom_types(spec))


def _opens_data(signature: fl.FunctionType) -> bool:
    return _has_sequence(signature.result) and not _has_sequence(signature.parameter)


def _opens_data_by_name(signature: fl.FunctionType) -> bool:
    """XLA has no strings, so such a leaf would run stepwise here, with no cache."""
    return _opens_data(signature) and any(
        structures.dtype_of(spec).kind == "O"
        for spec in structures.atom_types(signature.parameter)
    )


class _Remote:
    def __init__(
        self, ask: Ask, request: wire.Message, proto: bytes, signature: fl.FunctionType
    ) -> None:
        self._ask, self._request, self._signature = ask, request, signature
        self._unsent = {"proto": np.frombuffer(proto, np.uint8)}

    def leaf(self, name: str) -> local_computation.Leaf:
        return local_computation.Leaf(
            name, self._signature, self._once, for_clients=self._run
        )

    def _once(self, atoms: Sequence[Any]) -> list[Any]:
        # Not by its arguments: they may all be known while it is traced.
        if compat.is_tracing():
            raise errors.NotCompilableError(NOT_COMPILED)
        return self._run(atoms, None)

    def _run(self, atoms: Sequence[Any], count: int | None) -> list[Any]:
        types = structures.atom_types(self._signature.parameter)
        encoded = list(map(values.encode, atoms, types))
        request = {**self._request, **self._unsent, "count": count, "atoms": encoded}
        self._unsent = {}
        return self._ask(request, structures.atom_types(self._signature.result))
