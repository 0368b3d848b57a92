"""How a program reports a failed check, since compiled code cannot raise.

An error code is an int32[2]: the index of the client that failed, and the number of
the check's message. It is not one int64, which a TPU cannot send between devices.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tff_xla._src.base import errors
from tff_xla._src.passes import effects

SERVER = np.int32(2**31 - 2)
PASSED = np.array([2**31 - 1, 0], np.int32)


def of(client: ArrayLike, message: ArrayLike) -> jax.Array:
    """Returns the error code for a message's number, which is 0 if nothing failed."""
    both = jnp.stack([jnp.asarray(x, np.int32) for x in (client, message)])
    return jnp.where(both[1] == 0, PASSED, both)


def first(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns the failure of the first client, wherever it ran; `a` for the same."""
    return jnp.where(jnp.asarray(b)[0] < jnp.asarray(a)[0], b, a)


def first_row(codes: jax.Array) -> jax.Array:
    """As `first`, for a stack of error codes."""
    return _row(codes, jax.lax.argmin(codes[:, 0], 0, np.int32))


def earliest(codes: Sequence[ArrayLike]) -> jax.Array:
    """Returns the first of `codes` that is a failure."""
    stacked = jnp.stack(codes)
    return _row(stacked, jax.lax.argmax(stacked[:, 1] != 0, 0, np.int32))


def _row(codes: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(codes, index, keepdims=False)


def raise_if_failed(code: ArrayLike, failures: effects.Failures) -> None:
    """Raises the error that a code stands for."""
    client, message = np.asarray(code).tolist()
    if message:
        error = errors.CheckError(failures.message(message))
        raise error if client == SERVER else error.on_client(client)
