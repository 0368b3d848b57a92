"""One direction of one layer of an RNN, an LSTM or a GRU, as a scan.

`substitutes` puts this op into the graph.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid

from tff_xla._src.frontends.torch.ops.registry import rule

State = list[jax.Array]


def _lstm(x: jax.Array, h: jax.Array, state: State) -> State:
    i, f, g, o = jnp.split(x + h, 4, -1)
    cell = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    return [sigmoid(o) * jnp.tanh(cell), cell]


def _gru(x: jax.Array, h: jax.Array, state: State) -> State:
    (xr, xz, xn), (hr, hz, hn) = jnp.split(x, 3, -1), jnp.split(h, 3, -1)
    new = jnp.tanh(xn + sigmoid(xr + hr) * hn)
    return [new + sigmoid(xz + hz) * (state[0] - new)]


# Each takes the products of the input and of the hidden state, and the state.
_CELLS = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: [jnp.tanh(x + h)],
    "rnn_relu": lambda x, h, _: [jax.nn.relu(x + h)],
}


@rule("tff_xla.recurrence")
def _recurrence(
    kind: str,
    inputs: jax.Array,
    first: State,
    weight: jax.Array,
    bias: jax.Array | None,
    projection: jax.Array | None,
    reverse: bool,
) -> State:
    kernel = weight.T

    def step(state: State, x: jax.Array) -> tuple[State, jax.Array]:
        product = state[0] @ kernel
        h, *rest = _CELLS[kind](x, product if bias is None else product + bias, state)
        h = h if projection is None else h @ projection.T
        return [h, *rest], h

    last, outputs = lax.scan(step, first, inputs, reverse=reverse)
    return [outputs, *last]
