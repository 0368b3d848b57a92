"""Types, data and a FedAvg round that several tests share."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla

ROWS = fl.TensorType(np.float32, [None])
BATCH = (fl.TensorType(np.float32, [None, 3]), fl.TensorType(np.float32, [None]))
WEIGHTS = {"b": np.float32(0.5), "w": np.array([0.1, -0.2, 0.3], np.float32)}
RATE = 0.1


def at_clients(spec):
    return fl.FederatedType(spec, fl.CLIENTS)


def at_server(spec):
    return fl.FederatedType(spec, fl.SERVER)


def on_each(fn, spec):
    """Returns the federated computation that maps a JAX function over the clients."""
    local = tff_xla.computation(fn, spec)
    return fl.federated_computation(
        lambda x: fl.federated_map(local, x), at_clients(spec)
    )


def make_clients(sizes, batch=4, seed=0):
    rng = np.random.default_rng(seed)
    clients = []
    for size in sizes:
        x = rng.normal(size=(size, 3)).astype(np.float32)
        y = rng.normal(size=size).astype(np.float32)
        starts = range(0, size, batch)
        clients.append([(x[i : i + batch], y[i : i + batch]) for i in starts])
    return clients


def make_fed_avg():
    model_type, data_type = tff_xla.type_of(WEIGHTS), fl.SequenceType(BATCH)

    def loss(model, x, y):
        return jnp.mean((x @ model["w"] + model["b"] - y) ** 2)

    @tff_xla.computation(model_type, data_type)
    def train(model, batches):
        def step(state, batch):
            model, seen = state
            grads = jax.grad(loss)(model, *batch)
            model = jax.tree.map(lambda w, g: w - RATE * g, model, grads)
            return model, seen + batch[1].shape[0]

        return batches.reduce((model, jnp.float32(0)), step)

    @fl.federated_computation(at_server(model_type), at_clients(data_type))
    def fed_avg(model, data):
        trained, seen = fl.federated_map(train, (fl.federated_broadcast(model), data))
        return fl.federated_mean(trained, seen)

    return fed_avg


def numpy_fed_avg(model, clients):
    total, count = np.zeros(4), 0
    for batches in clients:
        w = np.append(model["w"], model["b"]).astype(np.float64)
        for x, y in batches:
            x = np.column_stack([x, np.ones(len(y))])
            w -= RATE * 2 * x.T @ (x @ w - y) / len(y)
        seen = sum(len(y) for _, y in batches)
        total, count = total + seen * w, count + seen
    return {"b": total[3] / count, "w": total[:3] / count}


def assert_close(got, want, rtol=1e-4, atol=1e-5):
    """Compares pytrees, in which a value at the clients counts as a list."""

    def listed(x):
        return (
            jax.tree.map(listed, list(x)) if type(x).__name__ == "ClientValues" else x
        )

    got, want = jax.tree.map(listed, (got, want))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol, atol)
