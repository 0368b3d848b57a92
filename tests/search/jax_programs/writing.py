"""Random choices, and the lines and names of the source that is being written."""

import collections
import contextlib
import dataclasses

from hypothesis import strategies as st


@st.composite
def _part(draw, write):
    draw(st.none())  # `write` draws the rest, which Hypothesis cannot tell.
    return write()


class Choices:
    """Hypothesis shrinks each choice towards its first option."""

    def __init__(self, draw):
        self._draw = draw

    def number(self, low, high):
        return self._draw(st.integers(low, high))

    def pick(self, options):
        return self._draw(st.sampled_from(list(options)))

    def weighted(self, weights):
        return self.pick(collections.Counter(weights).elements())

    def chance(self, percent):
        return self.pick(range(100)) >= 100 - percent

    def part(self, write):
        """Groups the choices of `write()`, so that shrinking can drop or move them."""
        return self._draw(_part(write))

    def several(self, write, percent, most):
        """Returns the results of `write()`: one, and each further one by chance."""

        def further():
            return [write()] if self.chance(percent) else []

        written = [self.part(write)]
        while len(written) < most and (more := self.part(further)):
            written += more
        return written

    def one_length(self, settings):
        """Whether all clients' sequences have one length, where that has a form."""
        return (
            settings.accelerator and settings.feed == "population" and self.chance(60)
        )

    def clients(self, write):
        """Returns `write()` for each client; at times for more than eight."""
        return self.several(write, 80, 6) * self.weighted({1: 8, 2: 1, 3: 1})


class Lines:
    def __init__(self):
        self._lines, self._indent, self._names = [], "", collections.Counter()

    def add(self, *lines):
        self._lines += [self._indent + line for line in lines]

    def name(self, prefix):
        self._names[prefix] += 1
        return f"{prefix}{self._names[prefix]}"

    def bind(self, prefix, expression):
        name = self.name(prefix)
        self.add(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def function(self, prefix, parameters):
        name, outer = self.name(prefix), self._indent
        self.add(f"def {name}({parameters}):")
        self._indent += "    "
        yield name
        self._indent = outer
        self.add(*[""] * (0 if outer else 2))

    def __str__(self):
        return "\n".join(self._lines)


@dataclasses.dataclass(frozen=True)
class Vector:
    name: str
    least: int  # A lower bound of its size.


@dataclasses.dataclass
class Draft:
    """What the leaves of one program share, and what they ask of its data."""

    choices: Choices
    topics: list[str]  # Few in one program, so that each is explored in depth.
    least: int  # The smallest size of a varying axis.
    statements: int  # How many more may be written.
    lines: Lines = dataclasses.field(default_factory=Lines)
    fields: set[str] = dataclasses.field(default_factory=set)
    small: bool = False  # Whether the cost grows fast with the sizes.

    def field(self, name):
        self.fields.add(name)
        return f'data["{name}"]'


@dataclasses.dataclass(frozen=True)
class Scope:
    """The names that code can use at one place in a leaf."""

    draft: Draft
    state: tuple[str, ...] = ("a",)  # What it may assign: `a`, `v`, `f` and `key`.
    has_data: bool = True
    depth: int = 0
    counters: tuple[str, ...] = ()  # Small integers, from 0.
    positives: tuple[str, ...] = ()  # Positive only where the code really runs.
    vectors: tuple[Vector, ...] = ()

    def inner(self, state, **more):
        grown = {name: (*new, *getattr(self, name)) for name, new in more.items()}
        return dataclasses.replace(self, state=state, depth=self.depth + 1, **grown)
