"""Frees a model along with the computations that run it.

A leaf is never freed, since any copy of a proto may name it. So the leaves here refer
to a model only weakly, and the federated computation around them holds it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import federated_language as fl

import tff_xla

_for_ever: set["Owner"] = set()


class Owner:
    """Holds the functions that some leaves call."""

    def __init__(self) -> None:
        self._functions: list[Callable[..., Any]] = []

    def lend(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that calls `fn`, and does not keep it alive."""
        self._functions.append(tff_xla.capture(fn))
        reference = weakref.ref(self._functions[-1])

        def lent(*args: Any) -> Any:
            if (function := reference()) is None:
                raise ReferenceError(
                    "The process or evaluation that this computation came from has "
                    "been freed. Keep it for as long as the computation is used."
                )
            return function(*args)

        lent.__name__ = fn.__name__
        return lent

    def attach(self, computation: Any) -> fl.framework.ConcreteComputation:
        """Returns `computation` as one that keeps the functions alive."""
        return _Shared(computation, self)


class _Owning(fl.framework.ConcreteComputation):
    """What a context gets. If it becomes part of another, the owner stays for ever."""

    def __init__(self, computation: Any, owner: Owner) -> None:
        super().__init__(
            computation_proto=computation.to_proto(),
            context_stack=computation.context_stack,
            annotated_type=computation.type_signature,
        )
        self._owner = owner

    def to_building_block(self) -> Any:
        _for_ever.add(self._owner)
        return super().to_building_block()

    def to_compiled_building_block(self) -> Any:
        _for_ever.add(self._owner)
        return super().to_compiled_building_block()


class _Shared(_Owning):
    """What a user gets. Unlike a context, a user may keep the proto alone."""

    def __init__(self, computation: Any, owner: Owner) -> None:
        super().__init__(computation, owner)
        self._called = _Owning(computation, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._called(*args, **kwargs)

    def to_proto(self) -> Any:
        _for_ever.add(self._owner)
        return super().to_proto()
