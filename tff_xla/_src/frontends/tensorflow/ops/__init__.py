"""The rules for TensorFlow's ops, and how to add one.

A *rule* is a function that does what one op does, with JAX. It takes the graph's node
and the node's inputs, and returns the op's outputs.

## Adding an op

1. Look up the op's inputs, attributes and outputs, with their names and defaults:
   `print(tf.raw_ops.NthElement.__doc__)`, or TensorFlow's page for `tf.raw_ops`.

2. Write the rule in the module of its family, beside its nearest relative. A new module
   in this folder is found by itself, and is a new family. This is `NthElement`, which
   has two inputs and an attribute (`reductions.py` has it with a range check):

       import jax
       import jax.numpy as jnp

       from tff_xla._src.frontends.tensorflow.graph import Node, rule
       from tff_xla._src.frontends.tensorflow.values import tensors

       @rule("NthElement", defaults={"reverse": False})
       def _nth_element(node: Node, x: jax.Array, n: jax.Array) -> jax.Array:
           rank = tensors.integer(n, "the rank")  # Needed while tracing.
           return jnp.sort(x)[..., -1 - rank if node["reverse"] else rank]

3. Add a row to `ROWS` in `tests/frontends/tensorflow/ops/test_single_ops.py`: the op's
   name, a function that calls it, and its arguments.

       ("NthElement", lambda x: raw.NthElement(input=x, n=1), floats(3, 5)),

   The test compares with TensorFlow's own answer: stepwise, compiled, and with a batch
   size that is known only at run time. Run it with `pytest tests/frontends/tensorflow
   -k Nth`. In a row, only the first argument has the batch axis. If others share it, or
   for anything more, write a test beside those of related ops in
   `tests/frontends/tensorflow/ops/`. Call `check` of
   `tests/frontends/tensorflow/harness.py` there, and name the arguments that have the
   batch axis, as in `harness.check(fn, x, y, batched=[0, 1])`.

4. Run `make ops-table`, which updates the list in `docs/ops.md`. In an environment of
   your own, `python -m tff_xla._src.frontends.tensorflow.listing docs/ops.md` does the
   same.

## Which decorator

* `@rule` suits nearly every op. Its inputs are JAX arrays, traced or concrete, with
  64-bit types on. Only strings arrive as NumPy arrays, of `bytes` objects; add
  `@moves_strings` below `@rule` if the op just rearranges them.
* `@numpy_rule` is for ops that XLA cannot run: those on strings, or whose result has a
  shape that depends on data. Its inputs are NumPy arrays. The op is computed while
  tracing if they are constants; otherwise the local computation runs stepwise.
* `@raw_rule` gets the evaluator's values unconverted: a `Tensor` (see
  `values/tensors.py`), a `Handle`, a tensor list or a `Dataset`. It is for ops that
  hold state or call functions, and for those that shapes pass through, like `Reshape`.

Arithmetic on shapes is caught by `shape_arithmetic.py` before it reaches a rule, so the
rules of `Mul`, `Cast` and the like need not care.

## What a rule gets and returns

**Attributes.** `node["key"]` is an `int`, `float`, `bool`, `str`, NumPy dtype, shape
(with `None` for unknown sizes), array, or a tuple of these. `node.binary("key")` is a
string as bytes, and `node.op` is the op's name. A graph leaves out every attribute that
has its default value, so declare `defaults`, and take dtypes from the inputs, not `T`.

**Inputs** are positional. An input that is a list arrives as several arguments.

**Outputs.** Return a JAX or NumPy array of exactly TensorFlow's dtype, a list for an
output that is a list, or `None`. If the op has several outputs, declare their names, as
in `outputs=("values", "indices")`, and return a tuple with one entry for each.

**Values that XLA needs while tracing,** such as an axis or a shape, are ordinary inputs
in TensorFlow. Pass the input itself, not something computed from it, to one of these.
They raise `NotCompilableError` if the value depends on data.

* `tensors.static(x, "the axis")` returns an array, `tensors.integer` an `int`, and
  `tensors.integers` a tuple. `tensors.known(x)` returns `None` instead of raising.
* `tensors.shape(x)` and `tensors.size(x)` also accept sizes that are symbolic, as a
  batch size often is. `tensors.from_sizes(sizes, dtype)` makes a tensor of such sizes.
* `==` on a symbolic size is false when it cannot tell. Use `tensors.same_size(a, b)`,
  `tensors.decide(operator.lt, a, b)` or `tensors.is_symbolic(*sizes)`.

**Errors.** Call `effects.check(ok, message)` for a condition on values, since compiled
code cannot raise. Raise `ValueError` for wrong shapes or attributes, and
`NotImplementedError` for an attribute that is not supported. While tracing, any
exception but `NotImplementedError` makes the local computation run stepwise, where it
is raised again if the op is really reached.
"""

import importlib
import pkgutil

from tff_xla._src.frontends.tensorflow.graph import op_registry

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def supported() -> dict[str, list[str]]:
    """Returns the names of the ops that have a rule, by family."""
    families: dict[str, list[str]] = {}
    for op, rule in sorted(op_registry.RULES.items()):
        families.setdefault(rule.family, []).append(op)
    return dict(sorted(families.items()))
