"""The padding rules, one file for each family of primitives.

A rule evaluates one JAX primitive on padded operands. Without one the primitive still
works, but is compiled once for each size, and beyond 256 sizes runs stepwise with the
warning "`name` works along an axis whose size varies". The primitives that have
a rule are those in `padding.registry.RULES`. To add a rule:

1. Write it in the file of its family, or a new one. `jax.make_jaxpr` shows the
   primitive's name and parameters. This is the whole rule for `lax.cumsum`:

       @rule("cumsum")
       def _cumsum(op: Op) -> Arrays:
           if not op.params["reverse"]:  # The padding comes last, and reaches nothing.
               return op.bind(*op.args)
           return op.bind(op.masked(0, 0, [op.params["axis"]]))

   `op.args` are the operands at their bounds, and their padding may hold anything, NaN
   too. `op.masked(operand, fill, axes)` fills it. `op.shapes` are the true, symbolic
   shapes, and `op.sizes.value(size)` is a size at run time. `op.bind` applies the
   primitive. Return a list of results, each with its contents at the start of every
   axis and anything after them, or `None` for a case that the rule cannot handle.
   A rule needs no derivative, since JAX differentiates before it runs. For an
   elementwise primitive, only add its name in `elementwise.py`.

2. Add a row to `DIFFERENTIABLE` or `OTHERS` in `tests/passes/padding/programs.py`. A
   row of `DIFFERENTIABLE` also has its gradient checked, so a primitive without a
   derivative belongs in `OTHERS`. A row is a function and its arguments. `X` is a
   matrix whose number of rows varies, and `XT` has three axes, of which the first two
   vary:

       "cumsum": (lambda x: lax.cumsum(x, 0, reverse=True), X),

   `pytest tests/passes/padding/test_rules.py -k cumsum` pads it with NaN, compares it
   with plain JAX, and fails if it took a slower route. `-k` matches the name of the
   row.

3. Add a template to `tests/search/jax_programs/expressions.py`, so that the random
   search combines it with other code. In `_VECTORS`, this says that the operand may be
   empty, and that the result is as long as it:

       "lax.cumsum({u}, reverse=True)": (0, _SAME),

   The top of that file explains `{u}` and the other fields. Templates in `_VECTORS`,
   `_MATRICES` and `_REDUCTIONS` take and return integers. A primitive that needs floats
   goes in `_MEASURES` if it has a derivative. Otherwise convert small integers to
   floats and the result back, so that nothing is rounded.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
