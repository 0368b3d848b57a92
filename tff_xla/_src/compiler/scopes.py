"""The names that are visible at a point of a computation."""

import bisect
import dataclasses

from tff_xla._src.compiler import conformity
from tff_xla._src.compiler.builder import Value


@dataclasses.dataclass(frozen=True)
class Scope:
    """The first `count` bindings of a block. Closures share it instead of copying."""

    parent: "Scope | None" = None
    bindings: dict[str, list[tuple[int, Value]]] = dataclasses.field(
        default_factory=dict
    )
    count: int = 0

    def bind(self, name: str, value: Value) -> "Scope":
        self.bindings.setdefault(name, []).append((self.count, value))
        return Scope(self.parent, self.bindings, self.count + 1)

    def look_up(self, name: str) -> Value:
        scope: Scope | None = self
        while scope is not None:
            versions = scope.bindings.get(name, [])
            if visible := bisect.bisect_left(versions, scope.count, key=lambda v: v[0]):
                return versions[visible - 1][1]
            scope = scope.parent
        raise conformity.malformed(f"it refers to `{name}`, which it does not define")
