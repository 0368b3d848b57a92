"""FedRep: each client fits a head of its own, and then improves the shared body.

Collins et al., "Exploiting Shared Representations for Personalized Federated Learning",
2021.
"""

from typing import Any

import optax

import digits
from tff_xla import learning


def fed_rep(
    model: learning.Model, rate: float = 0.3, head_epochs: int = 3, **options: Any
) -> learning.Process:
    def only(part: str) -> optax.GradientTransformation:
        frozen = {name: name != part for name in model.params}
        return optax.selective_transform(optax.sgd(rate), freeze_mask=frozen)

    def client_step(client: learning.Client) -> learning.Report:
        with_head = client.train(only("head"), epochs=head_epochs)
        return client.train(only("body"), start=with_head)

    return learning.algorithm(
        model,
        client_step,
        batch_size=16,
        local=lambda path: path == ("head",),
        aggregator=learning.mean(weighted=False),
        **options,
    )


if __name__ == "__main__":
    digits.run(fed_rep)
