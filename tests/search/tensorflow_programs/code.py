"""Writes the bodies of leaves: control flow around the expressions of the grammar."""

import string

from tests.search.jax_programs.writing import Lines
from tests.search.tensorflow_programs import grammar

_TWINS = {"j": "i", "y": "v", "e": "d"}  # A second hole of the same kind.
_DEEPEST = 3


class Writer:
    """Each statement changes `a`, so that a fault anywhere shows in the result."""

    def __init__(self, choices, topics):
        self.lines, self.fields = Lines(), {"m"}
        self._choices, self._topics = choices, topics
        self._statements = choices.number(1, 4)
        self._state = "a"  # What control flow carries.
        self._local = {}  # For each kind of hole, the names that enclosing code has.
        self._depth = 0

    def leaf(self, returns_vectors):
        """Returns the name of a function from `a` and `data` to a list, `a` first."""
        with self.lines.function("leaf", "a, data") as name:
            self._state, self._local, results = "a", {}, ["a"]
            self.lines.add('a = a + data["m"]')
            if "integers" in self._topics and self._choices.chance(30):
                self.lines.add(f"v = {self._fill('{x}')} + a % 3")
                self._state, self._local = "a, v", {"v": ["v"]}
            if "edges" in self._topics:
                results += self._choices.several(self._inexact, 80, 4)
            elif "gradients" in self._topics:
                results.append(self._gradient())
            else:
                self._block()
            if "v" in self._state:
                self.lines.add("a = 3 * a + digest(v)")
                results.append("v")
            if not returns_vectors:
                results[1:] = [f"head({x})" for x in results[1:]]
            self.lines.add(f"return [{', '.join(results)}]")
        return name

    def _fill(self, template, depth=1, **bound):
        """Returns the expression, after lines that compute what is in its holes."""
        for _, hole, _, _ in string.Formatter().parse(template):
            if hole:
                self._hole(hole, depth, bound)
        return template.format(**bound)

    def _rules(self, kind):
        tables = (grammar.TOPICS.get(topic, {}) for topic in self._topics)
        return [rule for table in tables for rule in table.get(kind, ())]

    def _hole(self, hole, depth, bound):
        choices, kind = self._choices, _TWINS.get(hole, hole)
        if hole in bound:
            return
        if kind not in grammar.ATOMS | grammar.DERIVED:
            self.fields.add(hole)
            bound[hole] = f'data["{hole}"]'
            return
        rules, shared = self._rules(kind), {}
        if base := {"w": "v", "g": "f"}.get(kind):
            self._hole(base, depth, bound)
            shared[base] = bound[base]
        if kind in grammar.DERIVED:
            text = self._fill(choices.pick(grammar.DERIVED[kind]), depth, **shared)
        elif rules and depth > 0 and choices.chance(70):
            text = self._fill(choices.pick(rules), depth - 1)
        elif self._local.get(kind) and choices.chance(60):
            text = choices.pick(self._local[kind])
        else:
            text = self._fill(choices.pick(grammar.ATOMS[kind]), 0)
        plain = text.isidentifier() or (text.endswith('"]') and " " not in text)
        bound[hole] = text if plain else self.lines.bind(kind, text)

    def _block(self):
        self._choices.several(self._statement, 40, 1 + (self._statements > 1))

    def _statement(self):
        self._statements -= 1
        nests = self._statements >= 0 and self._depth < _DEEPEST
        if nests and self._choices.chance(85 if "loops" in self._topics else 20):
            forms = [self._count] * 3 + [self._halve, self._cond, self._switch]
            forms += [self._scan, self._array, self._growing]
            forms += [self._reduce] * 4 * ("datasets" in self._topics)
            self._choices.pick(forms)()
        elif "v" in self._state and self._choices.chance(50):
            update = self._choices.pick(grammar.UPDATES)
            self.lines.add(f"v = {self._fill(update, v='v')}")
        else:
            term = self._choices.pick(self._rules("i") or ["{i}", "{k}"])
            self.lines.add(f"a = 3 * a + {self._fill(term, 2 - bool(self._depth))}")

    def _function(self, parameters, result, first=(), **local):
        """Writes a block as a function, in which the names in `local` fill holes."""
        outer = self._local
        self._local = outer | {k: [*outer.get(k, ()), x] for k, x in local.items()}
        self._depth += 1
        with self.lines.function("body", parameters) as name:
            self.lines.add(*first)
            self._block()
            self.lines.add(f"return {result}")
        self._local, self._depth = outer, self._depth - 1
        return name

    def _loop(self, test, start, step, **more):
        n, state = self.lines.name("n"), self._state
        start, test = self._fill(start), self._fill(test, n=n)
        body = self._function(
            f"{n}, {state}", f"{n} {step}, {state}", i=n, k=f"{n} % 5"
        )
        options = "".join(f", {key}={value}" for key, value in more.items())
        self.lines.add(
            f"{n}, {state} = tf.while_loop(lambda {n}, {state}: {test}, {body}, "
            f"({start}, {state}){options})",
            f"a = a + {n}",
        )

    def _count(self):
        test, start, step = self._choices.pick(
            [
                ("{n} < {k}", "tf.constant(0)", "+ 1"),
                ("{n} <= {k}", "{k}", "+ 2"),
                ("{n} > 0", "{k}", "- 1"),
                ("{n} >= {k}", "tf.constant(3)", "- 2"),
                ("({n} < {k}) & (a % 5 > 0)", "tf.constant(0)", "+ 1"),
            ]
        )
        more = {"maximum_iterations": 2} if self._choices.chance(15) else {}
        self._loop(test, start, step, **more)

    def _halve(self):
        self._loop("{n} > 0", "{i} % 9", "// 2")

    def _branch(self):
        parameters = ", ".join(f"{x}={x}" for x in self._state.split(", "))
        return self._function(parameters, self._state)

    def _cond(self):
        test, other = self._fill("{b}"), f"lambda: ({self._state})"
        self.lines.add(f"{self._state} = tf.cond({test}, {self._branch()}, {other})")

    def _switch(self):
        index = self._fill("{k} - 1")  # Out of range, it means the last branch.
        branches = f"{self._branch()}, lambda: ({self._state}), {self._branch()}"
        self.lines.add(f"{self._state} = tf.switch_case({index}, [{branches}])")

    def _folding(self, kind):
        n, state = self.lines.name("n"), self._state
        local = {"i": n, "k": f"{n} % 4"} if kind == "i" else {"v": n}
        return self._function(f"state, {n}", state, [f"{state} = state"], **local)

    def _scan(self):
        rows, state = self._fill("{V}"), self._state
        reverse = self._choices.chance(30)
        scan = f"tf.scan({self._folding('i')}, {rows}, ({state}), reverse={reverse})"
        self.lines.add(f"a = digest({scan}{'[0]' * ('v' in state)})")

    def _reduce(self):
        source, kind = self._choices.pick([("{d}", "i"), ("{D}", "v")])
        source, state = self._fill(source, 2), self._state
        self.lines.add(f"{state} = {source}.reduce(({state}), {self._folding(kind)})")

    def _array(self):
        """`map_fn` writes each step's result to a `TensorArray`."""
        n, rows = self.lines.name("n"), self._fill("{V}")
        parameters = ", ".join(f"{x}={x}" for x in self._state.split(", "))
        body = self._function(f"{n}, {parameters}", "a", i=n, k=f"{n} % 4")
        self.lines.add(f"a = digest(tf.map_fn({body}, {rows}))")

    def _growing(self):
        """A `TensorArray` gets an element in some steps, at its end or beyond."""
        n, items = self.lines.name("n"), self.lines.name("items")
        count, gap = self._fill("{k} % 4"), self._choices.number(0, 1)
        write = f"{items}.write({items}.size() + {gap}, a + {n})"
        step = f"tf.cond((a + {n}) % 3 > 0, lambda: {write}, lambda: {items})"
        self.lines.add(
            f"{items} = tf.TensorArray(tf.int32, 0, True, element_shape=[])",
            f"_, {items} = tf.while_loop(lambda {n}, _: {n} < {count}, "
            f"lambda {n}, {items}: ({n} + 1, {step}), (0, {items}))",
            f"a = a + digest({items}.stack())",
        )

    def _inexact(self):
        return self.lines.bind("r", self._fill(self._choices.pick(grammar.INEXACT)))

    def _gradient(self):
        point = self._fill("{h}")
        with self.lines.function("model", "p") as model:
            self.lines.add(f"p = {self._fill(self._choices.pick(grammar.KINKED), 0)}")
            self._choices.several(self._smooth, 25, 2)
            self.lines.add("return p")
        return self.lines.bind("r", f"gradient({model}, {point})")

    def _smooth(self):
        form = self._choices.pick(
            [
                "STEP",
                "STEP",
                "tf.cond({b}, lambda: STEP, lambda: p * 2)",
                "tf.while_loop(lambda n, p: n < tf.size(p), lambda n, p: (n + 1, "
                "STEP), (0, p), (tf.TensorShape([]), tf.TensorShape([None])))[1]",
                "tf.while_loop(lambda n, p: n < {k}, lambda n, p: (n + 1, STEP), "
                "(0, p), (tf.TensorShape([]), tf.TensorShape([None])), "
                "maximum_iterations=3)[1]",
            ]
        )
        step = self._choices.pick(grammar.SMOOTH)
        self.lines.add(f"p = {self._fill(form.replace('STEP', step), 0)}")
