"""From a `Computation` to a plan: a flat list of steps, and its stages."""

from tff_xla._src.compiler.stack_intrinsic import federated_stack
from tff_xla._src.compiler.to_plan import make_plan
