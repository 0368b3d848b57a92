"""Draws federated programs around JAX leaves."""

from hypothesis import strategies as st

from tests.search.programs import Program, settings

_SOURCE = """
import federated_language as fl
import jax.numpy as jnp
import numpy as np

import tff_xla

CALLS = [({clients},)]


def leaf(x):
    return jnp.cumsum(x).sum(dtype=np.int32)


def build():
    member = fl.TensorType(np.int32, [None])
    return fl.federated_computation(
        lambda x: fl.federated_map(tff_xla.computation(leaf), x),
        fl.FederatedType(member, fl.CLIENTS),
    )


def expected(clients):
    return [leaf(jnp.array(x, np.int32)) for x in clients]
"""


@st.composite
def programs(draw):
    clients = draw(st.lists(st.lists(st.integers(1, 9), max_size=5), min_size=1))
    return Program(_SOURCE.format(clients=clients), draw(settings()))
