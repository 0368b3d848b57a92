"""jaxlib 0.11 crashes if a `shard_map` reads an empty operand, so none does."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tests.programs import at_clients


def test_a_client_reads_an_empty_argument_and_an_empty_constant(compiled):
    nothing, empty = np.zeros(0, np.float32), fl.TensorType(np.float32, [0])

    @tff_xla.computation(empty, np.float32)
    def joined(shared, own):
        return jnp.concatenate([shared, nothing, own[None]])

    @fl.federated_computation(
        fl.FederatedType(empty, fl.SERVER), at_clients(np.float32)
    )
    def total(shared, own):
        return fl.federated_sum(
            fl.federated_map(joined, (fl.federated_broadcast(shared), own))
        )

    arguments = nothing, np.float32([1, 2, 4])
    np.testing.assert_array_equal(total(*arguments), [7])
    np.testing.assert_array_equal(jax.jit(tff_xla.to_jax(total))(*arguments), [7])
