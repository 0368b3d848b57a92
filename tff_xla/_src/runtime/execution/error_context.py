"""Makes an error name clients and fields as the caller knows them."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence

import federated_language as fl

from tff_xla._src.base import errors
from tff_xla._src.compiler.planning import placements, subrounds
from tff_xla._src.values import structures

_CLIENT = re.compile(r"^(On|,|It was raised by .* on) client (\d+)")
_WITH_CLIENT = errors.CheckError, errors.DisagreementError, FloatingPointError


def add_id(error: Exception, ids: Sequence[object] | None) -> None:
    """Adds the id of the client that an error names by its place in a cohort."""
    if ids is not None:
        _rename(error, lambda i: f"{i} (id {ids[i]!r})")


def renumber(error: Exception, span: range) -> None:
    """Makes an error from a subround name the client by its place in the cohort."""
    _rename(error, lambda i: span.start + i)


def _rename(error: Exception, name: Callable[[int], object]) -> None:
    def renamed(text: str) -> str:
        return _CLIENT.sub(lambda m: f"{m[1]} client {name(int(m[2]))}", text)

    if isinstance(error, structures.MismatchError):
        error.path = list(map(renamed, error.path))
    elif isinstance(error, _WITH_CLIENT):
        error.args = tuple(renamed(str(arg)) for arg in error.args)
    if hasattr(error, "__notes__"):
        error.__notes__ = list(map(renamed, error.__notes__))


@contextlib.contextmanager
def fields(type_spec: fl.Type, *, per_client: bool) -> Iterator[None]:
    """Makes an error about a subround's argument name the user's own field."""
    try:
        yield
    except structures.MismatchError as error:
        if error.path[:2] == ["argument", "[0]"]:
            parts = placements.parts_of(type_spec)
            pairs = zip(structures.paths(type_spec), parts, strict=True)
            paths = [p for p, t in pairs if subrounds.is_per_client(t) == per_client]
            error.path[1:3] = [paths[int(error.path[2][1:-1])]]
        raise
