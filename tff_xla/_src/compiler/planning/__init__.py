"""Turns a `Computation` into a plan, and a plan back into a `Computation`.

A plan is a flat list of steps: call a local computation once or on each client, or
combine the clients' values. Nothing here traces or runs any code.

Read `plan` first, which defines the steps. `to_plan` evaluates a computation's proto
and lets a `builder` collect them, with a rule from `intrinsics` for each intrinsic.
`pipelines` joins the steps that must share a shuffled dataset, and `stages` groups the
steps into passes over the clients. `to_computation` goes the other way, for
`mergeable_form` and `subrounds`, which split a computation into several.
"""

from tff_xla._src.compiler.planning.stack_intrinsic import federated_stack
from tff_xla._src.compiler.planning.to_plan import make_plan
