"""Warns of code that is compiled for so many sizes that the first call is slow."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Sequence

from tff_xla._src.base import jaxprs, scopes, tracebacks
from tff_xla._src.base.types import Jaxpr

_FEWEST_TRACES = 5
_FEWEST_EQUATIONS = 1000  # In all but one trace. They take about two seconds.

_noted = contextvars.ContextVar[dict[str, int] | None]("noted", default=None)


def note(traces: Sequence[Jaxpr], cause: Exception) -> None:
    """Takes the traces of one function, and the error that one for all sizes raised."""
    if (noted := _noted.get()) is None or len(traces) < _FEWEST_TRACES:
        return
    if sum(1 for jaxpr in traces[1:] for _ in jaxprs.walk(jaxpr)) >= _FEWEST_EQUATIONS:
        noted.setdefault(tracebacks.line_of(cause), len(traces))


@contextlib.contextmanager
def warning_of_repeats(warned: set[str]) -> Iterator[None]:
    """Warns after the block, of each line that is not in `warned` yet, and adds it.

    Inside a trace, a warning that is made an error would count as the code's own.
    """
    noted: dict[str, int] = {}
    with scopes.setting(_noted, noted):
        yield
    for line in sorted(noted.keys() - warned):
        warned.add(line)
        warnings.warn(
            f"The first call is slow: a function is compiled {noted[line]} times, "
            "because it needs the exact value of a size that varies, such as that of a "
            f"batch.{line}\nWith `n = x.shape[0]`, write `n` for `len(x)`, "
            "`n * 4 // 5` for `int(0.8 * n)`, and "
            "`jnp.argsort(jax.random.bits(key, (n,)))` for "
            "`jax.random.permutation(key, n)`. The guide has more, under "
            '"Uneven clients".',
            RuntimeWarning,
            stacklevel=1,
        )
