"""Frees a model along with the computations that run it.

A local computation is never freed, since any copy of a proto may name it. If it held
the model, no model would ever be freed. So the local computations here refer to a model
only weakly, and the federated computation around them holds it through an `Owner`.
"""

import weakref
from collections.abc import Callable

import federated_language as fl
from federated_language.framework import ConcreteComputation
from federated_language.proto import computation_pb2

import tff_xla
from tff_xla.learning._federated import PyTree

# The owners of computations that may have been copied, which must never be freed.
_for_ever: set["Owner"] = set()


class Owner:
    """Holds the functions that some local computations call."""

    def __init__(self) -> None:
        self._functions: list[Callable[..., PyTree]] = []

    def weakly(self, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Returns a function that calls `fn`, and does not keep it alive."""
        self._functions.append(tff_xla.capture(fn))
        reference = weakref.ref(self._functions[-1])

        def call(*args: PyTree) -> PyTree:
            if (function := reference()) is None:
                raise ReferenceError(
                    "The process or evaluation that this computation came from has "
                    "been freed. Keep it for as long as the computation is used."
                )
            return function(*args)

        call.__name__ = fn.__name__
        return call

    def attach(self, computation: ConcreteComputation) -> ConcreteComputation:
        """Returns `computation` as one that keeps the functions alive."""
        return _Shared(computation, self)


class _Owning(ConcreteComputation):
    """What a context gets. If it becomes part of another, the owner stays for ever."""

    def __init__(self, computation: ConcreteComputation, owner: Owner) -> None:
        super().__init__(
            computation_proto=computation.to_proto(),
            context_stack=computation.context_stack,
            annotated_type=computation.type_signature,
        )
        self._owner = owner

    def to_building_block(self) -> fl.framework.ComputationBuildingBlock:
        _for_ever.add(self._owner)
        return super().to_building_block()

    def to_compiled_building_block(self) -> fl.framework.ComputationBuildingBlock:
        _for_ever.add(self._owner)
        return super().to_compiled_building_block()


class _Shared(_Owning):
    """What a user gets. Unlike a context, a user may keep the proto alone."""

    def __init__(self, computation: ConcreteComputation, owner: Owner) -> None:
        super().__init__(computation, owner)
        self._called = _Owning(computation, owner)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self._called(*args, **kwargs)

    def to_proto(self) -> computation_pb2.Computation:
        _for_ever.add(self._owner)
        return super().to_proto()
