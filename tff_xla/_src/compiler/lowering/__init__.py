"""Turns a plan into one JAX function over a mesh of devices.

Read `lower_plan` first. It alternates the server's work with a `client_pass` for each
stage. In a pass, each device reads its clients from `client_inputs`, runs them singly
or in `chunks`, and folds their results into `accumulators`. Every local computation is
called through `local_calls`, and a check that fails comes out as one of `error_codes`.
`short_clients` spares most clients the cost of a few long ones.
Only `to_jax` needs `derivatives` and `program_primitive`.

Between local computations, a flat value has the form that `sequences.pytrees` gives
it, so that JAX can carry it through loops. Hence the many `PyTree`s here.
"""

from tff_xla._src.compiler.lowering.client_inputs import (
    RaggedInput,
    SlotTable,
    StackedInput,
)
from tff_xla._src.compiler.lowering.local_calls import StepNotCompilableError
from tff_xla._src.compiler.lowering.lower_plan import Inputs, Lowered
from tff_xla._src.compiler.lowering.options import AXIS, Options
