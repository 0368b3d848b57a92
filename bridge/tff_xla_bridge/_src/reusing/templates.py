"""Chooses the computation that the worker runs in the place of the user's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow_federated as tff

from tff_xla_bridge._src.reusing import lifting, outlines
from tff_xla_bridge._src.reusing.outlines import Outline, Place
from tff_xla_bridge._src.splitting.bodies import CannotSplitError
from tff_xla_bridge._src.splitting.computations import Computation


class WorseError(Exception):
    """Less of a template compiles than of the build that it was made from."""


class Template(Computation):
    """One of the user's builds, with the constants at `lifted` as further arguments."""

    def __init__(self, comp: tff.Computation, model: Template | None = None) -> None:
        """`comp` is the user's own, unless it was lifted from a `model`."""
        super().__init__(comp)
        self._type = (model or self).original.type
        self._outline = model.outline if model else None
        self.lifted: list[Place] = []
        # The places that must stay constant, such as sizes. Builds share this set.
        self.pinned: set[Place] = model.pinned if model else set()
        # The numbers of the local computations that ran in this process. A template
        # starts with those of an earlier build, and may add none.
        self.not_compiled: set[int] = set()
        self._stand_in: Template | None = None

    @property
    def outline(self) -> Outline:
        """That of the user's computation. Most are never compared, and need none."""
        self._outline = self._outline or outlines.outline(self.original)
        return self._outline

    @property
    def running(self) -> Template:
        """The computation that the worker runs for this one."""
        return self._stand_in or self

    @property
    def constants(self) -> list[np.ndarray]:
        """The further arguments that make `running` compute the same as this one."""
        return [self.outline.constants[place] for place in self.running.lifted]

    def choose(self, held: Sequence[Template]) -> None:
        """Looks for a stand-in among what the worker holds, the latest first."""
        if self._stand_in is None and self not in held:
            same = (x for x in held if x.key == self.key)
            self._stand_in = next(same, None) or self._relative(held)

    def note_not_compiled(self, number: int) -> None:
        """Takes note of a local computation that is to run here, or raises."""
        if self.lifted and number not in self.not_compiled:
            raise WorseError
        self.not_compiled.add(number)

    def give_up(self) -> None:
        """Leaves the stand-in, and pins constants: first those that may be sizes."""
        constants, template = self.outline.constants, self.running
        places = set(template.lifted)
        sizes = {
            x for x in places - self.outline.seeds if constants[x].dtype.kind != "f"
        }
        if template.pinned.isdisjoint(places):  # Else another build has pinned some.
            template.pinned |= sizes or places
        self._stand_in = None

    def _relative(self, held: Sequence[Template]) -> Template | None:
        if self.signature.parameter is None:  # It is seldom compiled at all.
            return None
        family = [
            (x, self.outline.differences(x.outline).union(x.lifted))
            for x in held
            if x._type == self._type and x.outline.digest == self.outline.digest
        ]
        if family:
            self.pinned = family[0][0].pinned
        family = [(x, places) for x, places in family if self.pinned.isdisjoint(places)]
        for relative, places in family:
            if len(places) == len(relative.lifted):
                return relative
        return self._lifting(*family[0]) if family else None

    def _lifting(self, relative: Template, places: set[Place]) -> Template | None:
        constants = {place: self.outline.constants[place] for place in sorted(places)}
        try:
            proto = lifting.lifted(self.original, constants)
        except CannotSplitError:
            return None
        template = Template(tff.framework.deserialize_computation(proto), self)
        template.lifted, template.not_compiled = (
            list(constants),
            {*relative.not_compiled},
        )
        return template
