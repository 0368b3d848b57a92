"""What all the folders share: names for types, and plain JAX on placed values.

A placed value is an `fl.Value` at the server or at the clients, as the body of a
federated computation sees it while it is traced.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import federated_language as fl
import jax
import jax.numpy as jnp
from federated_language import Value

import tff_xla

PyTree = Any  # Nested containers of arrays, which no Python type can describe.
Metrics = dict[str, jax.Array]
T = TypeVar("T")


class Dataset(Protocol):
    """A client's sequence of examples or batches, as a local computation gets it."""

    @property
    def length(self) -> jax.Array: ...
    def map(self, fn: Callable[[PyTree], PyTree]) -> "Dataset": ...
    def take(self, n: jax.Array) -> "Dataset": ...
    def shuffle(self, key: jax.Array) -> "Dataset": ...
    def batch(self, size: int) -> "Dataset": ...
    def reduce(self, initial: T, fn: Callable[[T, PyTree], T]) -> T: ...


def apply(fn: Callable[..., PyTree], *values: Value) -> Value:
    """Returns `fn(*values)`, for values that are all at the server or the clients."""

    def local_comp(arguments: PyTree) -> PyTree:
        return fn(*arguments)

    local_comp.__name__ = fn.__name__  # For errors, and for `explain`.
    return fl.federated_map(tff_xla.computation(local_comp), fl.federated_zip(values))


class Keys(NamedTuple):
    """A PRNG key at the server, and one at each client. Use each once, or `split`."""

    server: Value
    clients: Value

    def split(self) -> tuple["Keys", "Keys"]:
        """Returns two independent sets of keys."""

        def split_key(key: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(jax.random.split(key))

        server, clients = apply(split_key, self.server), apply(split_key, self.clients)
        return Keys(server[0], clients[0]), Keys(server[1], clients[1])


def round_keys(seed: Value, number: Value, tags: Value) -> Keys:
    """Returns keys that depend only on the seed, the round and the hash of an id."""

    def round_key(seed: jax.Array, number: jax.Array) -> tuple[jax.Array, ...]:
        key = jax.random.key(seed, impl="threefry2x32")
        return tuple(jax.random.split(jax.random.fold_in(key, number)))

    def client_key(key: jax.Array, tag: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, tag[0]), tag[1])

    server, shared = apply(round_key, seed, number)
    return Keys(server, apply(client_key, fl.federated_broadcast(shared), tags))


def is_key(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Tells whether an array holds PRNG keys, as `jax.random.key` makes them."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def nodes(tree: PyTree, cls: type[T]) -> list[T]:
    """Lists the nodes of a pytree that are instances of `cls`."""
    found = jax.tree.leaves(tree, lambda node: isinstance(node, cls))
    return [node for node in found if isinstance(node, cls)]


def map_nodes(fn: Callable[[T], PyTree], tree: PyTree, cls: type[T]) -> PyTree:
    """Returns a pytree with `fn` of each of its nodes that is an instance of `cls`."""
    old, structure = jax.tree.flatten(tree, lambda node: isinstance(node, cls))
    new = [fn(node) if isinstance(node, cls) else node for node in old]
    is_same = all(a is b for a, b in zip(old, new, strict=True))
    return tree if is_same else jax.tree.unflatten(structure, new)


def holds(tree: PyTree, cls: type) -> bool:
    """Tells whether any node of a pytree is an instance of `cls`."""
    return bool(nodes(tree, cls))


def is_concrete(tree: PyTree) -> bool:
    """Tells whether a pytree's arrays have values, unlike those under `jax.jit`."""
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def promoted(tree: PyTree) -> PyTree:
    """Returns the arrays as floats of at least 32 bits, which sums need."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), tree)


def difference(a: PyTree, b: PyTree) -> PyTree:
    """Returns `a - b` for pytrees, in floats of at least 32 bits."""
    return jax.tree.map(jnp.subtract, promoted(a), promoted(b))


def path_of(keys: tuple[Any, ...]) -> tuple[str, ...]:
    """Returns the path of a leaf as users' filters get it."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
