"""Applies plain JAX functions to placed values, and gives them their keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

import federated_language as fl
import jax

import tff_xla


def apply(fn: Callable[..., Any], *values: Any) -> Any:
    """Returns `fn(*values)`, for values that are all at the server or the clients."""

    def leaf(arguments: Any) -> Any:
        return fn(*arguments)

    leaf.__name__ = fn.__name__  # For errors, and for `explain`.
    return fl.federated_map(tff_xla.computation(leaf), fl.federated_zip(values))


class Keys(NamedTuple):
    """A PRNG key at the server, and one at each client. Use each once, or `split`."""

    server: Any
    clients: Any

    def split(self) -> tuple["Keys", "Keys"]:
        """Returns two independent sets of keys."""

        def split_key(key: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(jax.random.split(key))

        server, clients = apply(split_key, self.server), apply(split_key, self.clients)
        return Keys(server[0], clients[0]), Keys(server[1], clients[1])


def round_keys(seed: Any, number: Any, tags: Any) -> Keys:
    """Returns keys that depend on the seed, the round and a client's tag alone."""

    def round_key(seed: jax.Array, number: jax.Array) -> tuple[jax.Array, ...]:
        key = jax.random.key(seed, impl="threefry2x32")
        return tuple(jax.random.split(jax.random.fold_in(key, number)))

    def client_key(key: jax.Array, tag: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, tag[0]), tag[1])

    server, shared = apply(round_key, seed, number)
    return Keys(server, apply(client_key, fl.federated_broadcast(shared), tags))
