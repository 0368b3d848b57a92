"""What the jaxpr interpreters share: the loop, and JAX's control flow."""

from tff_xla._src.compat import bind
from tff_xla._src.jaxprs.control_flow import (
    CONTROL_FLOW,
    advanced,
    predicate_shape,
    rebuild,
    scan_operands,
    stateless,
    switch,
    while_operands,
)
from tff_xla._src.jaxprs.interpreter import (
    Atom,
    Rule,
    Traced,
    callee,
    context_of,
    evaluate,
    interpret,
    last_uses,
    multiplications,
    read,
    trace,
    walk,
)
