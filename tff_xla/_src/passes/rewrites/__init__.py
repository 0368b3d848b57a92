"""Replaces operations that XLA runs slowly inside a loop, most of all on a CPU.

A rewrite computes what one JAX primitive does, by other primitives. It is applied after
padding and differentiation, so it sees fixed shapes and needs no derivative. Read
`table` first; `repairs` uses the same walk to avoid faults of XLA's. To add a rewrite:

1. Write it in the file of its family; import a new file below. It takes the operands
   and the primitive's parameters, which `jax.make_jaxpr` shows. It returns the one
   result, with the same shape and dtype, or `None` to leave the equation as it is:

       @table.rule("cumsum")
       def _cumsum(x: jax.Array, *, axis: int, reverse: bool) -> jax.Array | None:
           if x.shape[axis] > 8:  # Say here why the new form is faster.
               return None
           return lax.associative_scan(lax.add, x, reverse, axis)

   It applies only on a CPU, unless it is also in `accelerators.RULES`.

2. Add a test to `tests/passes/rewrites/test_rewrites.py`. `compare` checks the values
   and the gradients for arguments of these shapes, and returns the primitives that are
   left:

       def test_cumsum():
           assert "cumsum" not in compare(lambda x: jnp.cumsum(x, 1), (3, 5))

3. Make sure that the random search writes the operation: as a layer in
   `tests/search/jax_programs/training.py`, or a template in `expressions.py` beside it,
   such as this one in `_MATRICES`:

       "jnp.cumsum({M}, 1)",

4. Keep it only if `python -m benchmarks` shows that it is faster.
"""

from tff_xla._src.passes.rewrites import convolutions, dot_general, max_pool, scatters
from tff_xla._src.passes.rewrites.accelerators import on_accelerator
from tff_xla._src.passes.rewrites.repairs import repair_eager_convolutions, repaired
from tff_xla._src.passes.rewrites.table import evaluate
