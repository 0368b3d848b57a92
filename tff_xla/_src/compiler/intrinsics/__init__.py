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
   * `builder.reduce(kind, value)`, which combines a value over the clients.

   This rule gives the distance between the largest and the smallest client value:

   >>> import federated_language as fl
   >>> import numpy as np
   >>> from tff_xla._src.compiler.intrinsics.registry import intrinsic
   >>> @intrinsic("federated_range")
   ... def _range(builder, type_spec, value):
   ...     ends = builder.reduce("max", value), builder.reduce("min", value)
   ...     result = type_spec.result.member
   ...     return builder.apply("federated_range", lambda a, b: [a - b], ends, result)

2. If `fl` has no function that writes the intrinsic into a computation, write one, as
   `compiler/stack_intrinsic.py` does. Export it in `tff_xla/__init__.py`, with a
   docstring like that file's, and name it in `docs/api.md`.

   >>> def federated_range(value):
   ...     result = fl.FederatedType(value.type_signature.member, fl.SERVER)
   ...     signature = fl.FunctionType(value.type_signature, result)
   ...     return fl.Value(fl.framework.Intrinsic("federated_range", signature))(value)

3. Test it in `tests/compiler/test_intrinsics.py`, whose fixture `every_way` runs a test
   in a loop, in chunks and stepwise. Nothing after the plan has to know the intrinsic.

   >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
   >>> print(fl.federated_computation(federated_range, at_clients)([4, 9, 2]))
   7
"""

import importlib
import pkgutil

from tff_xla._src.compiler.intrinsics.registry import value

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
