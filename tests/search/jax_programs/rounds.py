"""Rounds of intrinsics around random leaves, and uneven data for them."""

import random

import numpy as np

from tests.search.jax_programs import expressions, statements
from tests.search.jax_programs.writing import Draft, Lines, Scope, Vector

_TOPICS = {
    "loops": 5,
    "vectors": 5,
    "sizes": 3,
    "sequences": 3,
    "random": 2,
    "floats": 2,
}
_VECTOR = "fl.TensorType(np.int32, [None])"
_FIELDS = {
    "m": "np.int32",
    "x": _VECTOR,
    "y": _VECTOR,
    "table": "fl.TensorType(np.int32, [None, None])",
    "numbers": "fl.SequenceType(np.int32)",
    "batches": f"fl.SequenceType({_VECTOR})",
}

# From integers `{c}` at the clients to one at the server: the intrinsic and the oracle.
_AGGREGATIONS = [
    ("fl.federated_sum({c})", "sum({c})"),
    ("fl.federated_max({c})", "max({c})"),
    ("fl.federated_min({c})", "min({c})"),
    (
        "fl.federated_map(leaf(eager.digest), tff_xla.federated_stack({c}))",
        "eager.digest(jax.device_put(np.stack({c})))",
    ),
    (
        "fl.federated_secure_sum(fl.federated_map(leaf(lambda c: c & 63), {c}), 63)",
        "sum(c & 63 for c in {c})",
    ),
]
_SOURCE = """\
INT = np.{integer}
DATA = fl.to_type({{{fields}}})
CALLS = {calls}
TOLERANCE = {{"float32": 2e-4, "float64": 1e-9}}


{leaves}
def build():
    leaf = tff_xla.computation

    @fl.federated_computation(
        fl.FederatedType(INT, fl.SERVER), fl.FederatedType(DATA, fl.CLIENTS)
    )
    def program(s, data):
        {compiled}

    return program


def expected(s, data):
    s, data = jnp.asarray(s, INT), [eager.value(d, DATA) for d in data]
    {eager}
"""


def source(choices, settings):
    topics = choices.several(lambda: choices.weighted(_TOPICS), 40, 3)
    draft = Draft(choices, topics, choices.pick([1, 1, 2, 0]), choices.number(3, 7))
    writer = _Round(draft, settings)
    choices.several(writer.client_pass, 15, 2)
    writer.add(f"return [{', '.join(writer.results)}]")
    fields = [name for name in _FIELDS if name in draft.fields] or ["m"]
    return _SOURCE.format(
        integer="int64" if settings.x64 else "int32",
        fields=", ".join(f'"{name}": {_FIELDS[name]}' for name in fields),
        calls=_calls(draft, fields, settings),
        leaves=draft.lines,
        compiled="\n        ".join(writer.compiled),
        eager="\n    ".join(writer.eager),
    )


class _Round:
    """Writes each step twice: with intrinsics, and with lists of clients."""

    def __init__(self, draft, settings):
        self._draft, self._choices, self._names = draft, draft.choices, Lines()
        self._returns_vectors = settings.feed != "to_jax"
        self.compiled, self.eager, self.results = [], [], []
        self._server, self._kept = "s", {}

    def add(self, compiled, eager=None):
        self.compiled.append(compiled)
        self.eager.append(eager or compiled)

    def _bind(self, prefix, compiled, eager):
        name = self._names.name(prefix)
        self.add(f"{name} = {compiled}", f"{name} = {eager}")
        return name

    def client_pass(self):
        shared = self._server
        inputs = {"a": (f"fl.federated_broadcast({shared})", f"[{shared}] * len(data)")}
        inputs["data"] = ("data", "data")
        inputs |= {name: (kept, kept) for name, kept in self._kept.items()}
        leaf, outputs = self._client_leaf(list(inputs))
        compiled, eager = map(", ".join, zip(*inputs.values(), strict=True))
        typed = ", INT, DATA" if len(inputs) == 2 and self._choices.chance(30) else ""
        result = self._bind(
            "r",
            f"fl.federated_map(leaf({leaf}{typed}), ({compiled}))",
            f"list(map({leaf}, {eager}))",
        )
        made = {
            name: self._bind("c", f"{result}[{i}]", f"[r[{i}] for r in {result}]")
            for i, name in enumerate(outputs)
        }
        self._kept = {"v": made["v"]} if "v" in made else {}
        if self._returns_vectors:
            self.results += self._kept.values()
        self._aggregate(made)

    def _aggregate(self, made):
        choices, c = self._choices, made["a"]
        if "f" in made:
            f = made["f"]
            mean = self._bind("s", f"fl.federated_mean({f})", f"sum({f}) / len({f})")
            self.results.append(mean)
        if not choices.chance(50):
            self.results.append(c)
            self._kept["a"] = c
            return
        compiled, eager = choices.pick(_AGGREGATIONS)
        if choices.chance(15):
            term = self._plain_leaf()
            parts = [
                f"lambda t, c: t + {term}(c)",
                "lambda t, u: t + u",
                "jnp.negative",
            ]
            parts = ", ".join(f"leaf({part})" for part in parts)
            compiled = f"fl.federated_aggregate({{c}}, INT(0), {parts})"
            eager = f"-sum(map({term}, {{c}}))"
        server = self._bind("s", compiled.format(c=c), eager.format(c=c))
        # Only a sum shows a fault of any client.
        self.results += [server] if eager == "sum({c})" else [c, server]
        if choices.chance(15):
            leaf = self._plain_leaf()
            mapped = f"fl.federated_map(leaf({leaf}), {server})"
            server = self._bind("s", mapped, f"{leaf}({server})")
            self.results.append(server)
        self._server = server

    def _plain_leaf(self):
        with self._draft.lines.function("leaf", "a") as leaf:
            self._draft.statements += 2
            statements.block(Scope(self._draft, has_data=False))
            self._draft.lines.add("return a")
        return leaf

    def _client_leaf(self, parameters):
        """Returns the name of a new leaf, and the names of its results."""
        draft, lines, state = self._draft, self._draft.lines, ["a"]
        with lines.function("leaf", ", ".join(parameters)) as leaf:
            lines.add(f"a = a + {draft.field('m')}")
            if "v" in parameters:
                state.append("v")
            elif "vectors" in draft.topics and self._choices.chance(30):
                state.append("v")
                lines.add(f"v = {draft.field('x')} + a")
            if "floats" in draft.topics:
                state.append("f")
                lines.add("f = jnp.zeros(())")
            if "random" in draft.topics and self._choices.chance(30):
                state.append("key")
                lines.add(f"key = {expressions.key(Scope(draft), 0)}")
            vectors = (Vector("v", draft.least),) * ("v" in state)
            statements.block(Scope(draft, tuple(state), vectors=vectors))
            if "v" in state:
                lines.add("a = 3 * a + eager.digest(v)")
            outputs = [name for name in state if name != "key"]
            lines.add(f"return [{', '.join(outputs)}]")
        return leaf, outputs


def _calls(draft, fields, settings):
    """Later calls have new values, and mostly the same sizes, which reuses more."""
    choices = draft.choices
    most = choices.pick([3, 3, 4] if draft.small else [3, 5, 7, 25, 70])
    sizes = [*range(draft.least, min(most, 5)), most]
    if draft.small and len({"x", "y", "table", "batches"} & set(fields)) > 1:
        sizes = sizes[:2] if draft.least else sizes[:3]

    length = choices.one_length(settings) and choices.number(1, 3)

    def shapes():
        made = {"m": (), "numbers": (length or choices.number(0, 5),)}
        made["x"] = made["y"] = (choices.pick(sizes),)
        if "y" in fields and choices.chance(60):
            made["y"] = (choices.pick(sizes),)
        if "table" in fields:
            made["table"] = (choices.pick(sizes), choices.pick(sizes))
        if "batches" in fields:
            count = length or choices.number(0, 3)
            made["batches"] = [(choices.pick(sizes),) for _ in range(count)]
        return made

    layouts = [choices.clients(shapes)]
    match choices.weighted({"once": 17, "repeated": 2, "other sizes": 1}):
        case "repeated":
            layouts = [layouts[0][:3]] * 4
        case "other sizes":
            layouts.append(choices.clients(shapes))
    rng = random.Random(choices.number(0, 99))
    calls = [
        f"({rng.randrange(9)}, [\n"
        + "".join(f"    {_client(rng, client, fields)},\n" for client in layout)
        + "])"
        for layout in layouts
    ]
    return f"[{', '.join(calls)}]"


def _client(rng, shapes, fields):
    def numbers(shape):
        """They are positive, so that padding looks like none of them."""
        if isinstance(shape, list):
            return f"[{', '.join(map(numbers, shape))}]"
        if len(shape) > 1 and 0 in shape:
            return f"np.ones({shape}, np.int32)"
        flat = rng.choices(range(1, 10), k=int(np.prod(shape)))
        return str(np.reshape(flat, shape).tolist())

    return (
        "{" + ", ".join(f'"{name}": {numbers(shapes[name])}' for name in fields) + "}"
    )
