"""A rule for each intrinsic, which says what steps of a plan it stands for.

To add an intrinsic:

1. Write its rule in the file of its family, such as `aggregation.py`. A new file in
   this folder is found by itself. The rule runs once, while the plan is made. It gets
   the `Builder`, the intrinsic's `fl.FunctionType` and its argument. That holds no
   numbers: a tensor is a `Var`, a struct is a tuple, and a function is a callable.
   The rule adds steps, and returns its result in the same form. Most rules need only:

   * `builder.apply(name, code, argument, result_type)`, which runs JAX code. `code`
     takes the arrays of `argument` one by one, and returns a list of arrays. It runs
     on each client if any of them differs between the clients, and otherwise once.
   * `builder.reduce(kind, value)`, which combines a value over the clients. `kind` is
     "sum", "min", "max" or "stack". A stack gives each tensor a first axis with a row
     for each client, so `apply` can then compute anything else, such as a product.

   This rule gives the distance between the largest and the smallest client value:

   >>> import federated_language as fl
   >>> import numpy as np
   >>> from tff_xla._src.compiler.planning.intrinsics.registry import intrinsic
   >>> @intrinsic("federated_range")
   ... def _range(builder, type_spec, value):
   ...     ends = builder.reduce("max", value), builder.reduce("min", value)
   ...     result = type_spec.result.member
   ...     return builder.apply("federated_range", lambda a, b: [a - b], ends, result)

2. If `fl` has no function that writes the intrinsic into a computation, write one, as
   `planning/stack_intrinsic.py` does. A public name must keep working in later
   releases, so export it only if users need it. In that case, give it a docstring like
   that of `federated_stack`, import it in `tff_xla/__init__.py`, add it to `__all__`
   there, and name it in `docs/api.md`.

   >>> def federated_range(value):
   ...     result = fl.FederatedType(value.type_signature.member, fl.SERVER)
   ...     signature = fl.FunctionType(value.type_signature, result)
   ...     return fl.Value(fl.framework.Intrinsic("federated_range", signature))(value)

3. Test it in `tests/compiler/planning/test_intrinsics.py`, whose fixture `every_way`
   runs a test in a loop, in chunks and stepwise.

   >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
   >>> print(fl.federated_computation(federated_range, at_clients)([4, 9, 2]))
   7

Nothing after the plan has to know such an intrinsic. A stack, though, holds the values
of all clients at once. A new `kind` of reduction avoids that, but these places must all
learn of it:

* `ReduceKind` in `planning/plan.py` lists the kinds.
* `planning/reductions.py` has each kind's operation and starting value, and `_OPS` in
  `runtime/execution/stepwise.py` has the operation in NumPy.
* `Elementwise` in `lowering/accumulators.py` combines the results of the devices. Like
  `reductions.identity`, it takes a kind that it does not know for a maximum.
* `planning/to_computation.py` writes the step back as the intrinsic `federated_<kind>`,
  so register the rule under that name.
"""

import importlib
import pkgutil

from tff_xla._src.compiler.planning.intrinsics.registry import value

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
