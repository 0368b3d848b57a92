"""tff_xla without one of the forms that it uses on an accelerator."""

import math
from unittest import mock

from benchmarks.workloads import Round, Workload

_LOOPS = "tff_xla._src.passes.batching.while_loops"
_RULES = "tff_xla._src.passes.rewrites.accelerators.RULES"


def _decline(*args: object, **params: object) -> None:
    """A rule that leaves each equation as it is."""


SWITCHES = {
    "convolutions": mock.patch(
        "tff_xla._src.passes.batching.convolutions._MOST_SHIFTS", 0
    ),
    "pools": mock.patch.dict(
        _RULES, reduce_window_max=_decline, select_and_scatter_add=_decline
    ),
    "labels": mock.patch.dict(_RULES, {"scatter-add": _decline}),
    "scans": mock.patch("tff_xla._src.passes.kernels.scans.rearranged", _decline),
    "smaller chunks": mock.patch(f"{_LOOPS}._MOST_SIZES", 1),
    "light loops": mock.patch(f"{_LOOPS}._STEPS", 1),
    "one length": mock.patch(
        "tff_xla._src.runtime.packing.cohort_bounds.CohortBounds.one_length", False
    ),
    "first step": mock.patch(f"{_LOOPS}._WORTH_SHARING", math.inf),
}


def fed_avg(workload: Workload, *, without: str) -> Round:
    """The form stays off for the rest of this process."""
    from benchmarks import compiled  # The process that lists the forms may lack JAX.

    SWITCHES[without].start()
    return compiled.in_context(workload)
