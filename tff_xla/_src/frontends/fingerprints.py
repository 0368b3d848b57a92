"""`tff_xla.fingerprint`."""

import collections
import itertools

import federated_language as fl
from federated_language.proto.computation_pb2 import Computation

from tff_xla._src.base.jaxprs.fingerprints import Fingerprint, Hasher
from tff_xla._src.frontends import registry

Names = collections.ChainMap[str, int]


def fingerprint(computation: fl.framework.ConcreteComputation) -> Fingerprint:
    """Hashes what a computation computes, without compiling it.

    The hashes do not depend on the process, the devices, or the names and places of
    Python functions. The Python code behind a callback counts only by its name.

    Args:
        computation: A federated or a local computation, with types.

    Returns:
        A named tuple of four hexadecimal strings. `digest` differs whenever the
        operations or a constant do. `operations` covers the types and the operations
        alone. `constants` covers the floats and arrays of each local computation, and
        `functions` the set of nonlinear functions. Unlike the first two, these seldom
        change with a release of JAX.

    Examples:
        >>> def scaling(rate):
        ...     return tff_xla.computation(lambda x: rate * x, np.float32)
        >>> a, b, c = (tff_xla.fingerprint(scaling(rate)) for rate in (0.1, 0.1, 0.2))
        >>> a == b, a.operations == c.operations, a.constants == c.constants
        (True, True, False)
    """
    if not isinstance(computation, fl.framework.ConcreteComputation):
        raise TypeError(
            f"`fingerprint` takes a computation with types, got {computation!r}."
        )
    hasher, numbers = Hasher(), itertools.count()

    def add(node: Computation, names: Names) -> None:
        kind = node.WhichOneof("computation")
        hasher.words(kind)
        match kind:
            case "reference":  # By number, since `fl` generates the names.
                hasher.words(names[node.reference.name])
            case "selection":
                hasher.words(node.selection.index)
                add(node.selection.source, names)
            case "struct":
                hasher.words(*(element.name for element in node.struct.element))
                for element in node.struct.element:
                    add(element.value, names)
            case "block":
                hasher.words(len(node.block.local))
                names = names.new_child()
                for local in node.block.local:
                    add(local.value, names)
                    names[local.name] = next(numbers)
                add(node.block.result, names)
            case "lambda":
                fn = getattr(node, "lambda")
                hasher.words(str(fl.Type.from_proto(node.type)))
                add(fn.result, names.new_child({fn.parameter_name: next(numbers)}))
            case "call":
                add(node.call.function, names)
                add(node.call.argument, names)
            case "intrinsic":
                hasher.words(node.intrinsic.uri, str(fl.Type.from_proto(node.type)))
            case "literal":
                hasher.words(str(fl.Type.from_proto(node.type)))
                hasher.constant(fl.array_from_proto(node.literal.value))
            case "xla" if registry.holds_key(node):
                local_comp = registry.find(node)
                hasher.words(str(local_comp.signature))
                if local_comp.hashed is None:
                    raise TypeError(f"{local_comp.name} has no fingerprint.")
                hasher.include(local_comp.hashed, apart=True)
            case None:
                pass
            case _:
                hasher.data(node.SerializeToString(deterministic=True))

    add(registry.proto_of(computation), Names())
    return hasher.result()
