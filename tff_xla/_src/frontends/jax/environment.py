"""The settings under which a user's function runs."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import federated_language as fl
import jax

# The context manager for `jax_explicit_x64_dtypes` has no public name.
from jax._src import config

from tff_xla._src import structures
from tff_xla._src.frontends import protos
from tff_xla._src.frontends.jax import conversions
from tff_xla._src.local_computation import Leaf

_called: dict[int, Leaf] = {}


@contextlib.contextmanager
def user_code(x64: bool) -> Iterator[None]:
    """Gives the user's default dtypes, while 64-bit arguments stay 64-bit."""
    with (
        jax.enable_x64(x64),
        config.explicit_x64_dtypes(config.ExplicitX64Mode.ALLOW),
        fl.framework.get_context_stack().install(_LeafContext()),
    ):
        yield


def _leaf_of(comp: Any) -> Leaf:
    """Reads a leaf once. By identity, as hashing serialises the proto."""
    if (key := id(comp)) not in _called:
        _called[key] = protos.from_proto(comp.to_proto())
        weakref.finalize(comp, _called.pop, key, None)
    return _called[key]


class _LeafContext(fl.framework.SyncContext):
    """Lets one leaf call another."""

    def invoke(self, comp: Any, arg: Any) -> Any:
        proto, signature = comp.to_proto(), comp.type_signature
        if proto.WhichOneof("computation") not in ("tensorflow", "xla"):
            raise TypeError(
                "A `tff_xla.computation` cannot call a federated computation. Call "
                "both from a `federated_computation`."
            )
        with structures.inside("argument"):
            parameter = signature.parameter
            atoms = [] if parameter is None else conversions.to_atoms(arg, parameter)
        with jax.enable_x64(True):
            results = _leaf_of(comp).function(atoms)
        return conversions.to_pytree(results, signature.result)
