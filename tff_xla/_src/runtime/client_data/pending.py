"""A flat value that another process holds, and sends only if it is needed here."""

import dataclasses
from collections.abc import Callable

from tff_xla._src.runtime.client_data.per_client import PlanValue


@dataclasses.dataclass(frozen=True, eq=False)
class Pending:
    """A sequence, or one for each client, that the bridge has not read."""

    number: int  # By which the bridge knows it.
    read: Callable[[], PlanValue]


def read(value: PlanValue | Pending) -> PlanValue:
    """Returns the value itself."""
    return value.read() if isinstance(value, Pending) else value
