"""DP-SGD at each client: every example's gradient is clipped, and their sum gets noise.

Abadi et al., "Deep Learning with Differential Privacy", 2016. This protects examples.
The batches are shuffled and not Poisson samples, so `learning.epsilon` does not apply.
"""

from typing import Any

import jax
import optax

import digits
from tff_xla import learning


def dp_sgd(
    model: learning.Model,
    rate: float = 0.3,
    clip_norm: float = 2.0,
    noise_multiplier: float = 0.5,
    **options: Any,
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        def private(_: Any, params: Any, batch: Any, key: jax.Array) -> Any:
            def clipped(example: Any) -> Any:
                alone = jax.tree.map(lambda x: x[None], example)
                grads = client.gradient(params, alone, key)
                return optax.projections.projection_l2_ball(grads, clip_norm)

            total = jax.tree.map(lambda g: g.sum(0), jax.vmap(clipped)(batch))
            noise = optax.tree.random_like(jax.random.fold_in(key, 1), total)
            total = optax.tree.add_scale(total, noise_multiplier * clip_norm, noise)
            return optax.tree.scale(1 / 16, total)  # Also for a short batch.

        return client.train(optax.sgd(rate), adjust=private)

    return learning.algorithm(model, client_step, batch_size=16, **options)


if __name__ == "__main__":
    digits.run(dp_sgd)
