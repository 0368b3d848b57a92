"""Expressions, as tables of templates. To search with an operation, add a line.

In a template, `{u}` and `{w}` are integer vectors whose sizes vary, and `{n}` is the
size of `{u}`. `{M}` is a matrix, `{z}` a vector of small floats, `{i}` an integer
scalar, `{s}` and `{t}` Python integers made of sizes, and `{k}` is 1, 2 or 3.

Only integers decide what runs, and they wrap, so rounding never changes the path.
"""

import re

from tests.search.jax_programs.writing import Vector

_INTEGERS = ["{i} + {k}", "{i} >> {k}", "{i} ^ a", "jnp.maximum({i}, {k})", "-{i}"]

_SIZES = [
    "{s} + {k}",
    "{s} - {t}",
    "{s} * {t} % 1009",
    "({s} - 4) // {k}",
    "({s} - 4) % 3",
    "({s} + 5) ** 13 % 1009",
    "{s} * 2**31 // (2**30 + 1)",
    "({s} * 10**9 > 3 * 10**9) + 0",
    "({s} == {t}) + 0",
    "({s} != {k}) + 0",
    "({s} < {t}) + 0",
    "jnp.arange({n}).size",
    "(0.1 * {s} - {s} / 10 > 0) + 0",
    "(({n} + 1) ** 0.5 * (1 / ({n} + 1)) >= 0.5) + 0",
]
# These need the value of a size, so the leaf is traced for each.
_EXACT_SIZES = [
    "len({u})",
    "len({u}) * {s} % 1009",
    "(5 if {s} > {k} else 2)",
    "(5 if {s} == {t} else 2)",
    "(5 if {s} else 2)",
    "max({s}, {t})",
    "min({s}, {k})",
    "abs({s} - 2)",
    "len({{{s}, {t}}})",
    "{{1: 7, 2: 5}}.get({s}, 3)",
    "hash({s})",
    "({s} in (1, 3)) + 0",
    "({u}.shape == {w}.shape) + 0",
    "[4, 9, 6][{s} % 3]",
    "sum(range({n}))",
    "int(0.7 * {s})",
    "round({s} / 2)",
    "math.ceil({s} / 3)",
    "divmod({s}, 2)[1]",
    "({s} << 33) >> 32",
    "({s} & 1)",
    "int(np.prod({M}.shape))",
    "np.isscalar({s}) + 0",
]

# Each has the least size that `{u}` needs, and the least size of the result by that
# of `{u}`.
_SAME, _SHORTER, _ANY = (lambda n: n), (lambda n: max(n - 1, 0)), (lambda n: 0)
_VECTORS = {
    "{u} - 5": (0, _SAME),
    "{u} * {i}": (0, _SAME),
    "{u}[1:]": (0, _SHORTER),
    "{u}[:-1]": (0, _SHORTER),
    "{u}[1:] * {u}[:-1]": (0, _SHORTER),
    "jnp.arange(99)[: {n}]": (0, _SAME),
    "({u}[1:] if {n} > {k} else -{u})": (0, lambda n: min(n, 1)),
    "{u}[::-1]": (0, _SAME),
    "{u}[::2]": (0, lambda n: (n + 1) // 2),
    "{u}[:{k}]": (0, lambda n: min(n, 1)),
    "{u}[-{k}:]": (0, lambda n: min(n, 1)),
    "{u}[{n} // 2 :]": (0, lambda n: (n + 1) // 2),
    "jnp.arange({n})": (0, _SAME),
    "jnp.full({n} + 1, {i})": (0, lambda n: n + 1),
    "jnp.concatenate([{u}, {w}])": (0, _SAME),
    "jnp.pad({u}, (1, {k}), constant_values=7)": (0, lambda n: n + 2),
    "jnp.tile({u}, 2)": (0, _SAME),
    "jnp.repeat({u}, 2)": (0, _SAME),
    "jnp.roll({u}, {k})": (1, _SAME),
    "jnp.cumsum({u})": (0, _SAME),
    "lax.cummax(-{u}, reverse=True)": (0, _SAME),
    "jnp.sort({u})": (0, _SAME),
    "jnp.argsort({u} & 3)": (0, _SAME),
    "jnp.where({u} > 4, {u}, {i})": (0, _SAME),
    "{w}.sum() + {u}[({u} & 7) % {n}]": (1, _SAME),
    "{u}[({w} & 7) - 3]": (1, _ANY),
    '{u}.at[{w} & 7].get(mode="fill", fill_value=-3)': (1, _ANY),
    "{u}.at[{w} & 7].add(3)": (1, _SAME),
    '{u}.at[{u} & 7].max({u} + 1, mode="clip")': (1, _SAME),
    "{u}.at[({i} & 7) - 3].set(11)": (1, _SAME),
    "{u}.at[1:].add({u}[:-1])": (0, _SAME),
    "jax.ops.segment_sum({u}, {u} & 3, 3)": (0, lambda n: 3),
    "lax.dynamic_update_slice({u}, {u}[:1] + 1, [{i} & 7])": (1, _SAME),
    "lax.dynamic_slice({u}, [{i} & 7], [2])": (2, lambda n: 2),
    'lax.reduce_window({u}, 0, lax.add, [3], [{k}], "SAME")': (1, lambda n: 1),
    "{M}.sum({k} % 2)": (0, _ANY),
    "{M}.max(0, initial=-99)": (0, _ANY),
    "{M}.ravel()": (0, _ANY),
}
_EXACT_VECTORS = {
    "lax.associative_scan(jnp.add, {u})": (1, _SAME),
    "lax.top_k({u}, min(len({u}), 2))[0]": (1, lambda n: 1),
    "{u}[: len({u}) * 2 // 3]": (0, _ANY),
    "{u} + np.arange(len({u}), dtype=np.int32)": (0, _SAME),
    "jnp.stack([*{u}][::-1])": (1, _SAME),
}
_MATRICES = [
    "{M}[:, :-1]",
    "{M}[:, 1:] - {M}[:, :-1]",
    "{M}[1:]",
    "{M}.T",
    "{M} @ {M}.T",
    "jnp.tril({M})",
    "jnp.cumsum({M}, 1)",
    "jnp.sort(-{M}, 0)",
    "jnp.concatenate([{M}, {M} - 5], {k} % 2)",
    "{u}[:, None] - {w}",
]

# From vectors to an integer, each with the least size that `{u}` needs.
_REDUCTIONS = {
    "{u}.sum()": 0,
    "eager.digest({u})": 0,
    "eager.digest({u} + 1)": 0,
    "({u} | 1).prod()": 0,
    "({u} > 2).all()": 0,
    "({u} < 2).any()": 0,
    "{u} @ {u}[::-1]": 0,
    "jnp.array_equal({u} > 0, {w} > 0)": 0,
    "(jnp.arange({n}) < 0.6 * {n}).sum()": 0,
    "jnp.sum(np.arange(80) < np.array([[0.6], [0.7]]) * {n})": 0,
    "jnp.trace({M})": 0,
    "(-{u}).max()": 1,
    "{u}[1:].max(initial=-99)": 0,
    "{u}.argmin()": 1,
    "{u}[-1]": 1,
    "{u}[({i} & 7) - 3]": 1,
    "jnp.searchsorted(jnp.sort({u}), {i} & 7)": 1,
}
# From `{z}`, which is not empty, to a float. Each has a derivative.
_MEASURES = [
    "{z}.mean()",
    "{z}.var()",
    "(-{z}).max()",
    "jax.nn.logsumexp({z})",
    "jax.nn.softmax({z})[-1]",
    "jnp.log({z}).sum() / {z}.shape[0]",
    "jnp.linalg.norm({z}) / math.pi",
    "jnp.sin({z}[1:] * {z}[:-1]).sum() / {z}.size",
    "jnp.cos(jnp.cumsum({z}) / {z}.size).mean()",
    "jnp.sort({z})[{z}.shape[0] // 2]",
    "jnp.sqrt({z}[jnp.arange(3) % {z}.size]).sum()",
    "jnp.tanh(jnp.outer({z}, {z})).mean()",
    "lax.scan(lambda h, e: (jnp.sin(h / 2 + 1 / e), h), {z}[0], {z})[1].mean()",
    "lax.cond({i} & 1, jnp.mean, lambda z: jnp.log(z).mean(), {z})",
    "jnp.sin(jnp.outer({z}, {z})[:, :-1].at[:, jnp.arange({z}.size - 1)].get()).sum()",
    "jax.checkpoint(lambda z: jnp.sin(z - z.mean()) ** 2)({z}).mean()",
]

_KEYS = [
    "jax.random.fold_in({key}, {i} & 255)",
    "jax.random.split({key})[1]",
]
_DRAWS = [
    "jax.random.bits({key}, {shape}, np.uint16).astype(int)",
    "jax.random.bits({key}, {shape}, np.uint32).astype(np.int32)",
    "(jax.random.uniform({key}, {shape}) * 64).astype(int)",
    "jax.random.bernoulli({key}, 0.5, {shape}).astype(int)",
]


def fill(scope, template, depth=1, **given):
    """Draws what a template names. It may add lines, which bind its operands."""
    choices = scope.draft.choices
    makers = {
        "i": lambda: integer(scope, depth - 1),
        "k": lambda: choices.number(1, 3),
        "u": lambda: vector(scope, depth - 1).name,
        "w": lambda: vector(scope, 0).name,
        "n": lambda: f"{operand('u')}.shape[0]",
        "s": lambda: size(scope, depth - 1),
        "t": lambda: size(scope, 0),
        "M": lambda: _matrix(scope, depth - 1),
        "key": lambda: key(scope, depth - 1),
    }

    def operand(name):
        if name not in given:
            given[name] = choices.part(makers[name])
        return given[name]

    names = re.findall(r"{(\w+)}", template)
    return template.format_map({name: operand(name) for name in names})


def integer(scope, depth=1):
    """An integer scalar."""
    draft = scope.draft
    if depth > 0 and draft.choices.chance(30):
        return f"({fill(scope, draft.choices.pick(_INTEGERS), depth)})"
    names = ["a", *scope.counters * 2, *scope.positives[:1]]
    chosen = draft.choices.pick(names + ["m", "m"] * scope.has_data)
    return draft.field("m") if chosen == "m" else chosen


def bound(scope):
    """A small number of steps, from a constant, a counter, the data or a size."""
    draft, choices = scope.draft, scope.draft.choices
    sized = scope.has_data and "vectors" in draft.topics
    kinds = {"constant": 2, "counter": 4 * bool(scope.counters), "data": 2}
    match choices.weighted(kinds | {"size": 2 * sized}):
        case "constant":
            return str(choices.pick([3, 4, 2, 1]))
        case "counter":
            form = choices.pick(["{}", "{}", "{}", "({} + 1)", "(3 - {})"])
            return form.format(choices.pick(scope.counters))
        case "data":
            return f"({integer(scope)} & 3)"
    draft.small = True
    return fill(scope, choices.pick(["{n}", "{n}", "({n} - 1)", "({n} // 2)"]), 0)


def size(scope, depth=1):
    """A Python integer, to eager JAX."""
    draft = scope.draft
    if depth <= 0:
        return fill(scope, draft.choices.pick(["{n}", "{u}.size"]), 0)
    exact = draft.choices.chance(50)
    draft.small |= exact
    template = draft.choices.pick(_EXACT_SIZES if exact else _SIZES)
    return f"({fill(scope, template, depth - draft.choices.chance(75) * (depth > 1))})"


def vector(scope, depth=1):
    draft, choices = scope.draft, scope.draft.choices
    if depth <= 0 or not choices.chance(75):
        chosen = choices.pick([*scope.vectors * 3, "x", "x", "y"])
        if isinstance(chosen, Vector):
            return chosen
        return Vector(draft.field(chosen), draft.least)
    u = choices.part(lambda: vector(scope, depth - 1))
    exact = "sizes" in draft.topics and choices.chance(15)
    draft.small |= exact
    table = _EXACT_VECTORS if exact else _VECTORS
    template = choices.pick(t for t in table if table[t][0] <= u.least)
    name = draft.lines.bind("u", fill(scope, template, u=u.name))
    return Vector(name, table[template][1](u.least))


def _matrix(scope, depth):
    draft = scope.draft
    draft.small = True
    if depth < 0 or not draft.choices.chance(60):
        return draft.field("table")
    return draft.lines.bind("M", fill(scope, draft.choices.pick(_MATRICES), 0))


def reduction(scope):
    """An integer that depends on a vector."""
    choices = scope.draft.choices
    u = choices.part(lambda: vector(scope, 2))
    if choices.chance(50):
        return f"eager.digest({u.name})"
    template = choices.pick(t for t, least in _REDUCTIONS.items() if least <= u.least)
    return f"({fill(scope, template, u=u.name)})"


def measure(scope):
    """A float that depends on a vector, or on the gradient by one."""
    choices, lines = scope.draft.choices, scope.draft.lines
    u = choices.part(lambda: vector(scope))
    filled = u.name if u.least else f"jnp.append({u.name}, 2)"
    z = lines.bind("z", f"(({filled} & 7) + 1).astype(float) / 4")
    template = choices.pick(_MEASURES)
    scope.draft.small |= "scan" in template
    if not choices.chance(50):
        return fill(scope, template, z=z)
    gradient = f"jax.grad(lambda z: {fill(scope, template, z='z')})({z})"
    return f"{gradient} @ jnp.cos(jnp.arange({z}.size, dtype=float))"


def key(scope, depth=1):
    choices = scope.draft.choices
    if depth > 0 and choices.chance(30):
        return fill(scope, choices.pick(_KEYS), depth)
    if "key" in scope.state:
        return "key"
    impl = choices.pick(["threefry2x32", "rbg", "rbg", "unsafe_rbg"])
    return f'jax.random.key({integer(scope, 0)}, impl="{impl}")'


def random_integer(scope):
    """An integer that depends on random numbers."""
    choices = scope.draft.choices
    sized = scope.has_data and "vectors" in scope.draft.topics
    shape = fill(scope, choices.pick(["(2,)", *["{u}.shape"] * 2 * sized]), 0)
    return f"eager.digest({fill(scope, choices.pick(_DRAWS), 2, shape=shape)})"
