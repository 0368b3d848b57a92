"""The rules that give each of PyTorch's ops in JAX.

To add one, find its schema with `torch.ops.aten.NAME.OVERLOAD._schema`, and copy a
neighbour in the file of its kind:

    @rule("cumsum")  # All overloads. "cumsum.default" would name one, and comes first.
    def _cumsum(x, dim, *, result):
        return jnp.cumsum(x, dim, result.dtype)

Take the op out of `LEFT_OUT` in `tests/frontends/torch/samples.py`, run
`ALL_SAMPLES=cumsum pytest tests/frontends/torch/test_samples.py`, and then
`make ops-table`. An op that has a rule is kept whole. PyTorch decomposes the others,
and replaces ops that work in place. A decomposition has the op's values, but may have
another gradient at a tie or a pole; `derivatives.define` then gives PyTorch's.

- A rule gets the schema's positional arguments, with their defaults filled in, and the
  keywords that the call gave, but for `dtype` and those about devices and memory.
- A tensor is a JAX array, and a dtype is NumPy's. A size is an `int` or one of JAX's
  symbolic sizes, for which `==` means "certainly equal". A scalar is a Python number
  or a size; a float that depends on a size is an array.
- A rule with the keyword `result` gets the `jax.ShapeDtypeStruct` of its result, or a
  list of them. One with the keyword `key` gets a PRNG key of its own.
- Results are cast to PyTorch's dtypes. Return `None` for one that only PyTorch's own
  backward pass reads. An int64 has 32 bits where its values fit, so use `result.dtype`.
- Images are carried with their channels last, as a `layouts.Permuted`. `@rule` hides
  that by transposing them. `@pointwise` keeps the layout at no cost to the rule, and
  `@layout_rule` hands over each tensor as it is.
- Raise `NotImplementedError` for an option that the rule lacks. To check values as the
  program runs, call `passes.effects.check`.
"""

import importlib
import pkgutil

from tff_xla._src.frontends.torch.ops.registry import RULES, decompositions, find

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
