"""What our interpreters of jaxprs share.

Padding, batching, effects and rewrites each trace a function to a jaxpr, and then
evaluate its equations in their own way. Read `interpreter` first: it has that loop,
which takes a rule for one equation. `control_flow` lets a rule reach inside `cond`,
`while` and `scan`, and `convolutions` helps to write a convolution as other operations.
"""

from tff_xla._src.base.compat import bind
from tff_xla._src.base.jaxprs.control_flow import (
    CONTROL_FLOW,
    descend,
    predicate_shape,
    rebuild,
    recomputed,
    scan_operands,
    select,
    stateless,
    switch,
    while_operands,
)
from tff_xla._src.base.jaxprs.convolutions import bordered, flattened, shifted, window
from tff_xla._src.base.jaxprs.elementwise import ELEMENTWISE
from tff_xla._src.base.jaxprs.interpreter import (
    CUSTOM_DERIVATIVES,
    Atom,
    Env,
    Rule,
    Traced,
    avals,
    callee,
    context_of,
    dependent_outputs,
    evaluate,
    inputs,
    interpret,
    last_uses,
    multiplications,
    nested,
    pullback,
    read,
    trace,
    walk,
)
