"""Rounds of training on embedding tables, of which a client touches a few rows."""

from tests.search.jax_programs.writing import Lines

_SOURCE = """\
FLOAT = np.{dtype}
ROWS = {rows}
BATCH = fl.TensorType(np.int32, [None, 2])
DATA = fl.SequenceType(BATCH)
TOLERANCE = {{"float32": 2e-4, "float64": 1e-9}}
rng = np.random.default_rng(0)

weights = [rng.normal(size=shape).astype(FLOAT) for shape in {shapes}]
{spoiled}
clients = [
    [rng.integers({low}, {high}, (size, 2), np.int32) for size in sizes]
    for sizes in {sizes}
]
CALLS = [(weights, clients)]


{functions}


def build():
    @fl.federated_computation(
        fl.FederatedType(tff_xla.type_of(weights), fl.SERVER),
        fl.FederatedType(DATA, fl.CLIENTS),
    )
    def program(weights, data):
        arguments = fl.federated_broadcast(weights), data
        sent = fl.federated_map(tff_xla.computation(train), arguments)
        return {aggregate}, sent[2]

    return program


def expected(weights, data):
    sent = [train(jax.device_put(weights), eager.value(d, DATA)) for d in data]
    arrays, counts, losses = zip(*sent)
    return [{oracle} for x in map(np.stack, zip(*arrays))], losses
"""
_AGGREGATES = [
    ("fl.federated_sum(sent[0])", "x.sum(0)"),
    ("fl.federated_mean(sent[0])", "x.mean(0)"),
    ("fl.federated_mean(sent[0], sent[1])", "(x.T * counts).T.sum(0) / sum(counts)"),
    ("fl.federated_mean(sent[0], sent[1])", "(x.T * counts).T.sum(0) / sum(counts)"),
    ("fl.federated_max(sent[0])", "np.maximum(x.max(0), np.finfo(FLOAT).min)"),
]
_LOOKUPS = [
    "{table}[{ids}]",
    "{table}.at[{ids}].get(mode='clip')",
    "{table}.at[{ids}].get(mode='fill', fill_value=0.5)",
    "jnp.take({table}, {ids} % ROWS, axis=0)",
    "jax.vmap(lambda i: lax.dynamic_index_in_dim({table}, i, 0, False))({ids})",
    "lax.dynamic_index_in_dim({table}, ({ids})[0], 0)",
]
_IDS = ["x[:, 0]", "x[:, 1]", "x.sum(1) % 7", "x[:, 0] // 2"]
# The new momentum `m`, and the new weights `w`. The last two move unnamed rows.
_OPTIMIZERS = [
    ("m", "w - 0.25 * g"),
    ("m", "w + -0.25 * jnp.clip(g, -0.1, 0.1)"),
    ("m", "w - 0.25 * g / jnp.maximum(jnp.sqrt(jnp.sum(g * g)), 0.5)"),
    ("m", "w - 0.25 * (g + 0.5 * (w - first))"),
    ("m", "lax.cond(x[0, 0] % 2 == 0, lambda: w - 0.25 * g, lambda: w)"),
    ("0.5 * m + g", "w - 0.25 * m"),
    ("m + g * g", "w - 0.25 * g / jnp.sqrt(m + 0.5)"),
    ("m", "w - 0.25 * g - 0.125 * (x[0, 0] % 2).astype(FLOAT)"),
    ("m", "w - 0.25 * (g + 0.125 * w)"),
]
_SENT = [
    "new",
    "old - new",
    "(new - old) / jnp.maximum(jnp.abs(new - old).max(), 0.125)",
    "jnp.where(jnp.isfinite(new - old).all(), new - old, 0)",
    "new * new",
]


def _loss(choices, lines, tables):
    with lines.function("loss", "w, x"):
        lines.add("h = 0")
        for table in [*range(tables), *[0] * choices.number(0, 1)]:
            names = {"table": f"w[{table}]", "ids": choices.pick(_IDS)}
            lines.add(f"h = jnp.tanh(h + {choices.pick(_LOOKUPS).format(**names)})")
        lines.add("h = h @ w[-1]", *["h = h @ w[0].T"] * choices.chance(8))
        lines.add("return jnp.square(h).mean()")


def _train(choices, lines):
    momentum, weights = choices.pick(_OPTIMIZERS)
    epoch = "batches.reduce(state, step)"
    epochs = [epoch, f"lax.fori_loop(0, 2, lambda _, state: {epoch}, state)"]
    lines.add(
        "def moved(w, m, g, first, x):",
        f"    m = {momentum}",
        f"    return {weights}, m",
        "",
        "",
        "def train(weights, batches):",
        "    def step(state, x):",
        "        w, m, count, total = state",
        "        value, g = jax.value_and_grad(loss1)(w, x)",
        "        w, m = zip(*(moved(*each, x) for each in zip(w, m, g, weights)))",
        "        return list(w), list(m), count + 1, total + value",
        "",
        "    zeros = [jnp.zeros_like(w) for w in weights]",
        "    state = list(weights), zeros, FLOAT(0.5), FLOAT(0)",
        f"    w, _, count, total = {choices.pick(epochs)}",
        f"    sent = [{choices.pick(_SENT)} for old, new in zip(weights, w)]",
        "    return sent, count, total",
    )


def source(choices, settings):
    lines, rows = Lines(), choices.pick([11, 40])
    shapes = [(rows, 3), *choices.pick([[], [], [(rows, 3)], [(rows + 2, 3)]])]
    _loss(choices, lines, len(shapes))
    _train(choices, lines)

    def client():
        return [choices.pick([2, 3]) for _ in range(choices.pick([2, 3, 1, 0]))]

    spoiled = choices.pick([""] * 4 + ["np.inf", "np.nan"])
    aggregate, oracle = choices.pick(_AGGREGATES)
    low, high = choices.pick([(0, 8), (0, rows), (-rows - 3, rows + 3)])
    return _SOURCE.format(
        dtype="float64" if settings.x64 and choices.chance(50) else "float32",
        rows=rows,
        shapes=[*shapes, (3, 3)],
        spoiled=spoiled and f"weights[0][9, 1] = {spoiled}",
        low=low,
        high=high,
        sizes=[[3, 2, 3], *choices.several(client, 70, 5)],
        functions=lines,
        aggregate=aggregate,
        oracle=oracle,
    )
