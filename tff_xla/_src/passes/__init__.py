"""Transforms jaxprs. Nothing here knows of placements or plans.

Read `targets` first: it lists the compiler passes of each target, in order. `pipeline`
defines the kinds of pass, and applies a list. A pass runs after padding and
differentiation, so it sees fixed shapes and needs no derivative. It sees a client's
code; of the server's, only `kernels/server.py` changes anything.

To add a pass:

1. Write its file. If it replaces one equation, it is a `Rewrite` in `rewrites/`. Its
   rule takes the operands and the parameters that `jax.make_jaxpr` shows:

       from tff_xla._src.passes.pipeline import Rewrite

       def _cumsum(x: jax.Array, *, axis: int, reverse: bool) -> jax.Array | None:
           if x.shape[axis] > 8:  # Say here why the new form is faster.
               return None
           return lax.associative_scan(lax.add, x, reverse, axis)

       SHORT_CUMSUMS = Rewrite("short_cumsums", {"cumsum": _cumsum})

   If it must look at several equations, it is a `GraphPass`; `graph` has an example.

2. Add it to the lists in `targets` that it is faster on. `tff_xla.explain` now names it
   where it changes a program, and `TFF_XLA_WITHOUT_PASSES` can switch it off. A file
   outside `rewrites/` and `kernels/` also needs a layer in `pyproject.toml`.

3. Add a test to `tests/passes/rewrites/test_rewrites.py`. `compare` checks the values
   and the gradients for arguments of these shapes, after the passes of `targets.CPU`,
   and returns the primitives that are left:

       def test_cumsum():
           assert "cumsum" not in compare(lambda x: jnp.cumsum(x, 1), (3, 5))

   For a pass of another list, `test_pipeline.py` shows how to apply it alone.

4. Make sure that the random search writes the operation: as a layer in
   `tests/search/jax_programs/training.py`, or a template in `expressions.py` beside it,
   such as this one in `_MATRICES`:

       "jnp.cumsum({M}, 1)",

   `make search` ends by counting the programs that each pass changed.

5. Keep it only if some job gains 5%. This times a workload with it and without:

       python -m benchmarks --parts passes --without short_cumsums --workloads cnn

6. Give it a row in that target's table in `docs/performance.md`.
"""
