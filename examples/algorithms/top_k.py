"""Top-k compression with error feedback: what a client does not send, it sends later.

Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", 2018.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

import digits
from tff_xla import learning


def top_k(
    model: learning.Model, rate: float = 0.3, k: int = 200, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        report = client.train(optax.sgd(rate))
        owed, unravel = ravel_pytree(optax.tree.add(report.update, client.state))
        _, places = jax.lax.top_k(abs(owed), k)
        sent = jnp.zeros_like(owed).at[places].set(owed[places])
        return report._replace(update=unravel(sent), state=unravel(owed - sent))

    return learning.algorithm(
        model,
        client_step,
        batch_size=16,
        client_state=optax.tree.zeros_like(model.params),
        update_bytes=8 * k,
        **options,
    )


if __name__ == "__main__":
    digits.run(top_k)
