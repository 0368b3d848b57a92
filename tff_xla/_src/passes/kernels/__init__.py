"""Our own CPU kernels for products, convolutions, reductions and pools, in float32.

They read their operands in place and take their sizes at run time, so a short batch
costs only its real rows. `csrc/` has the C++, which `setup.py` builds.

Like the rewrites, they are put in after padding and differentiation, and change how
sums round. Read `interpreter` first. It makes a `graph` of a jaxpr, and asks
`contractions`, `convolutions`, `reductions` or `pools` for a kernel in place of an
equation. Most of them describe a sum of products as `regions` over `views` of the
operands; `products` then lets that one kernel take over the equations that follow.

A change needs a case in `tests/passes/kernels/`, which compares with NumPy or XLA for
each instruction set and under AddressSanitizer. `make` builds the C++ again.
"""

from tff_xla._src.passes.kernels.interpreter import evaluate, takes
from tff_xla._src.passes.kernels.library import cores, status
from tff_xla._src.passes.kernels.scans import evaluate as with_scans_rearranged
from tff_xla._src.passes.kernels.splits import split_or_repaired
