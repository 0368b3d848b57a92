"""The settings under which a user's function runs."""

import contextlib
import math
from collections.abc import Iterator

import federated_language as fl
import jax

from tff_xla._src.base import caches, compat
from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends import protos, registry
from tff_xla._src.frontends.jax import closures, conversions
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import FlatValue

_called = caches.ByOwner[LocalComputation](math.inf)


@contextlib.contextmanager
def user_code(x64: bool) -> Iterator[None]:
    """Gives the user's default dtypes, while 64-bit arguments stay 64-bit."""
    with (
        jax.enable_x64(x64),
        compat.allow_explicit_x64(),
        fl.framework.get_context_stack().install(_LocalContext()),
    ):
        yield


def lazily(value: FlatValue, x64: bool) -> FlatValue:
    """Makes a lazy sequence compute its elements with the settings of `user_code`."""
    if not isinstance(value, sequences.Indexed):
        return value
    element = closures.checked()(user_code(x64)(value.element))
    return sequences.Indexed(value.length, value.capacity, element)


class _LocalContext(fl.framework.SyncContext):
    """Lets one local computation call another."""

    def invoke(self, comp: fl.framework.ConcreteComputation, arg: PyTree) -> PyTree:
        proto, signature = registry.proto_of(comp), comp.type_signature
        if proto.WhichOneof("computation") not in ("tensorflow", "xla"):
            raise TypeError(
                "A `tff_xla.computation` cannot call a federated computation. Call "
                "both from a `federated_computation`."
            )
        with structures.inside("argument"):
            parameter = signature.parameter
            values = [] if parameter is None else conversions.flatten(arg, parameter)
        with jax.enable_x64(True):
            results = _called.get(comp, lambda: protos.from_proto(proto)).function(
                values
            )
        return conversions.to_pytree(results, signature.result)
