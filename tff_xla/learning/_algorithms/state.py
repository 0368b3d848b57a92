"""`State`, which is all that changes from round to round."""

from typing import NamedTuple

import jax

from tff_xla.learning._data import ClientStore
from tff_xla.learning._federated import PyTree


class State(NamedTuple):
    """All that changes from round to round. `Process.initialize` gives the first.

    Attributes:
        round: How many rounds have run.
        seed: All PRNG keys come from this and from `round`.
        params: The weights that are trained.
        model_state: What the loss updates itself, such as batch norm's statistics.
        optimizer: The state of the server's optimizer.
        aggregator: The state of the aggregator.
        shared: The algorithm's state at the server, or `None`.
        clients: A `ClientStore` of the algorithm's state at the clients, or `None`.

    Examples:
        >>> model = learning.Model(lambda w, x: w * x, 5.0, [0.0])
        >>> state = learning.fed_sgd(model, optax.sgd(1.0), batch_size=1).initialize()
        >>> int(state.round), float(state.params)
        (0, 5.0)
    """

    # Checkpoints hold the names of these fields.
    round: jax.Array
    seed: jax.Array
    params: PyTree
    model_state: PyTree
    optimizer: PyTree
    aggregator: PyTree
    shared: PyTree
    clients: ClientStore | None
