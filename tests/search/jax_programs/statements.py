"""The statements of a leaf. Each changes its state, so none is dead code.

The state is an integer `a`, and at times a vector `v`, a float `f` and a `key`.
"""

import contextlib

from tests.search.jax_programs import expressions
from tests.search.jax_programs.expressions import bound, fill, integer
from tests.search.jax_programs.writing import Vector

_DEEPEST = 3


def block(scope):
    scope.draft.choices.several(lambda: _statement(scope), 55 - 10 * scope.depth, 4)


def _statement(scope):
    draft = scope.draft
    draft.statements -= 1
    topics = set(draft.topics if scope.has_data else ["loops"])
    nests = scope.depth < _DEEPEST and draft.statements > 0
    loops = nests * (3 if "loops" in topics else 1)
    weights = {
        _mix: 3,
        _reduce_vector: 12 * ("vectors" in topics),
        _use_size: 16 * ("sizes" in topics),
        _change_vector: 8 * ("v" in scope.state),
        _change_float: 16 * ("f" in scope.state),
        _draw: 12 * ("random" in topics),
        _halve: 5 * bool(scope.positives),
        _fori_loop: 3 * loops,
        _while_loop: loops,
        _scan: loops,
        _cond: loops,
        _switch: loops,
        _call: nests,
        _map_vector: 2 * nests * ("vectors" in topics),
        _reduce_sequence: 24 * nests * ("sequences" in topics) // (1 + 3 * scope.depth),
        _shuffle: 2 * ("sequences" in topics),
    }
    draft.choices.weighted(weights)(scope)


def _absorb(scope, value):
    """An odd factor loses no bit of `a`."""
    scope.draft.lines.add(f"a = 3 * a + {value}")


def _mix(scope):
    _absorb(scope, integer(scope))


def _reduce_vector(scope):
    _absorb(scope, expressions.reduction(scope))


def _use_size(scope):
    _absorb(scope, expressions.size(scope, 2))


def _change_vector(scope):
    changes = ["v + {i}", "3 * v + v[::-1]", "jnp.cumsum(v)", "v.at[{i} & 3].add(a)"]
    change = scope.draft.choices.pick(changes[: 4 if scope.draft.least else 3])
    scope.draft.lines.add(f"v = {fill(scope, change)}")


def _change_float(scope):
    scope.draft.lines.add(f"f = 0.75 * f + {expressions.measure(scope)}")


def _draw(scope):
    _absorb(scope, expressions.random_integer(scope))
    if "key" in scope.state:
        scope.draft.lines.add("key = jax.random.split(key)[0]")


def _halve(scope):
    """Never ends in an untaken branch, after a loop's last step, or on padding."""
    start = scope.draft.choices.pick(scope.positives)
    scope.draft.lines.add(
        "_, a = lax.while_loop(",
        f"    lambda c: c[0] != 1, lambda c: (c[0] >> 1, 3 * c[1] + 1), ({start}, a)",
        ")",
    )


def _carried(scope):
    """Returns the part of the state that inner code changes, and its source."""
    state = scope.state if scope.draft.choices.chance(75) else ("a",)
    return state, "a" if len(state) == 1 else f"({', '.join(state)})"


@contextlib.contextmanager
def _function(scope, prefix, parameters, carry):
    """Opens a function, among whose parameters `{}` stands for the carry."""
    lines = scope.draft.lines
    name = carry if carry.isidentifier() else "carry"
    with lines.function(prefix, parameters.format(name)) as function:
        if name != carry:
            lines.add(f"{carry} = carry")
        yield function


def _fori_loop(scope):
    choices, lines = scope.draft.choices, scope.draft.lines
    (state, carry), i, steps = _carried(scope), lines.name("i"), bound(scope)
    if steps.startswith("("):
        steps = lines.bind("n", steps)
    with _function(scope, "body", f"{i}, {{}}", carry) as body:
        block(scope.inner(state, counters=[i], positives=[f"({steps} - {i})"]))
        lines.add(f"return {carry}")
    first = choices.pick([0, 0, 0, 1])
    lines.add(f"{carry} = lax.fori_loop({first}, {steps}, {body}, {carry})")


def _while_loop(scope):
    choices, lines = scope.draft.choices, scope.draft.lines
    (state, _), i = _carried(scope), lines.name("i")
    steps = lines.bind("n", bound(scope))
    tests = [f"c[0] < {steps}", f"c[0] < {steps} - (c[1] & 1)"]
    test = choices.pick([*tests, f"c[0] != jnp.maximum({steps}, 0)"])
    rest = ", ".join(state)
    with _function(scope, "body", "{}", f"({i}, {rest})") as body:
        block(scope.inner(state, counters=[i], positives=[f"({steps} - {i})"]))
        lines.add(f"return {i} + 1, {rest}")
    lines.add(f"_, {rest} = lax.while_loop(lambda c: {test}, {body}, (0, {rest}))")


def _elements(scope):
    """Returns a vector that is not empty, and a name for its elements, by role."""
    draft = scope.draft
    sized = scope.has_data and "vectors" in draft.topics
    if not (sized and draft.least and draft.choices.chance(70)):
        i = draft.lines.name("i")
        return f"jnp.arange({draft.choices.number(2, 4)})", i, {"counters": [i]}
    draft.small, e = True, draft.lines.name("e")
    return draft.field(draft.choices.pick("xy")), e, {"positives": [e]}


def _scan(scope):
    choices, lines = scope.draft.choices, scope.draft.lines
    (state, carry), (xs, e, role) = _carried(scope), _elements(scope)
    with _function(scope, "body", f"{{}}, {e}", carry) as body:
        block(scope.inner(state, **role))
        lines.add(f"return {carry}, a + {e}")
    option = choices.pick(["", "", ", reverse=True", ", unroll=2"])
    lines.add(f"{carry}, ys = lax.scan({body}, {carry}, {xs}{option})")
    if choices.chance(50):
        _absorb(scope, "eager.digest(ys)")


def _map_vector(scope):
    lines, (xs, e, role) = scope.draft.lines, _elements(scope)
    # Under `vmap`, JAX itself runs both branches, and steps that are over.
    mapper = scope.draft.choices.pick(["lax.map({}, {})", "jax.vmap({})({})"])
    with lines.function("each", f"{e}, a=a") as each:
        inner = scope.inner(("a",), **role)
        if "vmap" in mapper:
            (_halve if "positives" in role else _mix)(inner)
        else:
            block(inner)
        lines.add(f"return a + {e}")
    _absorb(scope, f"eager.digest({mapper.format(each, xs)})")


def _branch(scope, state, carry, positive):
    with _function(scope, "branch", "{}", carry) as branch:
        block(scope.inner(state, positives=[positive]))
        scope.draft.lines.add(f"return {carry}")
    return branch


def _cond(scope):
    choices, lines = scope.draft.choices, scope.draft.lines
    (state, carry), n = _carried(scope), lines.bind("n", f"{bound(scope)} % 3")
    taken = _branch(scope, state, carry, n)
    other = "lambda same: same"
    if choices.chance(40):
        other = _branch(scope, state, carry, f"(2 - 2 * {n})")
    lines.add(f"{carry} = lax.cond({n} > 0, {taken}, {other}, {carry})")


def _switch(scope):
    lines = scope.draft.lines
    (state, carry), n = _carried(scope), lines.bind("n", bound(scope))
    first, last = (
        _branch(scope, state, carry, p) for p in (f"(1 - {n})", f"({n} - 1)")
    )
    branches = f"[{first}, lambda same: same, {last}]"
    lines.add(f"{carry} = lax.switch({n}, {branches}, {carry})")


def _call(scope):
    lines, (state, carry) = scope.draft.lines, _carried(scope)
    with _function(scope, "helper", "{}", carry) as helper:
        block(scope.inner(state))
        lines.add(f"return {carry}")
    lines.add(f"{carry} = jax.jit({helper})({carry})")


def _reduce_sequence(scope):
    draft, choices, lines = scope.draft, scope.draft.choices, scope.draft.lines
    draft.small = True
    field = choices.pick(["numbers", "batches"])
    sequence, least = draft.field(field), draft.least if field == "batches" else None
    for _ in range(choices.number(0, 2)):
        match choices.pick(["take", "map", "repeat", "batch", "batch"]):
            case "take":
                sequence += f".take({bound(scope)})"
            case "map":
                sequence += f".map(lambda e: e + ({integer(scope)} & 3))"
            case "repeat":
                sequence += fill(
                    scope, choices.pick([".repeat(2)", ".repeat({i} & 1)"])
                )
            case "batch" if least is None:
                sequence, least = f"{sequence}.batch({choices.number(2, 3)})", 1
    sequence, e, i = lines.bind("q", sequence), lines.name("e"), lines.name("i")
    state = _carried(scope)[0]
    rest, left = ", ".join(state), f"({sequence}.length - {i})"
    with _function(scope, "step", f"{{}}, {e}", f"({i}, {rest})") as step:
        if least is None:
            inner = scope.inner(state, positives=[e, left], counters=[i])
            _absorb(inner, e)
        else:
            element = [Vector(e, least)]
            inner = scope.inner(state, positives=[left], counters=[i], vectors=element)
            _absorb(inner, f"{e}.sum()")
        block(inner)
        lines.add(f"return {i} + 1, {rest}")
    lines.add(f"_, {rest} = {sequence}.reduce((0, {rest}), {step})")


def _shuffle(scope):
    """The order is the compiler's own, so the result must not depend on it."""
    draft = scope.draft
    shuffled = f"{draft.field('numbers')}.shuffle({expressions.key(scope, 0)})"
    totals = [
        "reduce(a, lambda t, e: t + e**3)",
        "batch(3).reduce(a, lambda t, e: t + (e**3).sum() + e.size**2)",
        "batch(10**9).reduce(a, lambda t, e: t + (e**3).sum() + e.size**2)",
    ]
    draft.lines.add(f"a = {shuffled}.{draft.choices.pick(totals)}")
