"""The bytes that a round sends each way, for the history."""

import dataclasses
from typing import Any

import federated_language as fl
import jax
import numpy as np
from federated_language import Value

from tff_xla.learning._aggregators.traffic import Encoding
from tff_xla.learning._algorithms import parts
from tff_xla.learning._federated import Metrics, PyTree, apply

_DOWN, _UP = "masked_bytes_down", "masked_bytes_up"


@dataclasses.dataclass(frozen=True)
class Payload:
    """What one client gets and sends. A mask decides how much of the last two."""

    down: int
    up: int
    weights: PyTree  # Their shapes and dtypes, or `None` if `down` includes them.
    update: Encoding | None  # `None` if `up` includes it.

    def of_parts(self, masks: Value, like: PyTree) -> list[Value]:
        """Returns the metrics that `totals` needs. `like` has an update's shapes."""

        def part_bytes(mask: PyTree) -> dict[str, Any]:
            counts, found = parts.sizes(mask, like), {}
            if self.weights is not None:
                widths = (x.dtype.itemsize for x in jax.tree.leaves(self.weights))
                found[_DOWN] = sum(n * w for n, w in zip(counts, widths, strict=True))
            if self.update is not None:
                found[_UP] = self.update.size(counts)
            return found

        return [fl.federated_sum(apply(part_bytes, masks))] if self._varying() else []

    def _varying(self) -> list[str]:
        pairs = (_DOWN, self.weights), (_UP, self.update)
        return [name for name, x in pairs if x is not None]

    def totals(
        self, metrics: Metrics, asked: int, reported: int
    ) -> tuple[dict[str, Any], int | None, int]:
        """Returns a round's other metrics, and its bytes down and up."""
        rest = dict(metrics)
        sizes = {name: int(np.asarray(rest.pop(name))) for name in self._varying()}
        up = reported * self.up + sizes.get(_UP, 0)
        if (
            _DOWN in sizes and reported < asked
        ):  # Their steps would have told the parts.
            return rest, None, up
        return rest, asked * self.down + sizes.get(_DOWN, 0), up
