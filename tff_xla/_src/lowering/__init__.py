"""From a plan to JAX functions over a mesh.

`program` lowers a whole plan, with a `client_pass` for each of its stages. A pass reads
`feeds`, runs the clients in `chunks`, and folds them into `accumulators`. Leaves run
through `calls`, and values cross between them by `sealing`. Only `to_jax` needs
`derivatives` and `opaque`.
"""

from tff_xla._src.lowering.chunks import Options
from tff_xla._src.lowering.client_inputs import (
    AXIS,
    RaggedInput,
    SlotTable,
    StackedInput,
)
from tff_xla._src.lowering.local_calls import StepNotCompilableError
from tff_xla._src.lowering.lower_plan import Inputs, Lowered
