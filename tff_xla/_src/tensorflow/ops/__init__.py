"""The rules for TensorFlow's ops. Each module here is a family, and is found by itself.

A rule is a function of the node and its inputs (`identities.py` is a small example):

    @registry.rule("TopKV2", outputs=("values", "indices"), defaults={"sorted": True})
    def _top_k(node: graphs.Node, x: jax.Array, k: jax.Array) -> Any:
        return lax.top_k(x, tensors.integer(k, "k"))

**The node.** `node.op` is the op's name and `node["key"]` an attribute: an `int`,
`float`, `bool`, `str` (`node.binary("key")` for bytes), NumPy dtype, shape (`None`
where unknown), array, or a tuple of these. Graphs leave out attributes that have their
default, `T` included, so declare `defaults`, and take dtypes from the inputs.

**Inputs** are JAX arrays with 64-bit types on, traced or concrete, whose sizes may be
symbolic. Lists of inputs arrive flat. Strings are NumPy arrays of `bytes` objects
(`structures.is_text`), and so is dtype `object` in an attribute.

**Outputs.** Return an array (JAX or NumPy) of exactly TensorFlow's dtype, a list for
an output that is a list, or `None`. Function bodies refer to outputs by name, so an op
with several declares `outputs`, and returns a tuple with one entry for each.

**What XLA must know while tracing.** Given an input itself, not something computed
from it, these return its value or raise `NotCompilableError`:

* `tensors.static(x, "the axis")`, `integer` and `integers`: an array, `int` or tuple;
  `tensors.known(x)` returns `None` instead of raising.
* `tensors.shape(x)`, `size` and `symbolic`: a tuple, one item, or an array of objects,
  of sizes that may be symbolic. `tensors.from_sizes(sizes, dtype)` is the way back.
* `==` on a symbolic size is false when it cannot tell. Use `tensors.same_size(a, b)`,
  `tensors.decide(operator.lt, a, b)` and `tensors.is_symbolic(*sizes)`.

**Ops that XLA cannot run**, on strings or with shapes that depend on data, declare
`inputs="numpy"`. They get NumPy arrays, so they fold where the inputs are constants,
and otherwise send the leaf to the stepwise interpreter.

**Errors.** Use `effects.check(ok, message)` for what depends on values, and raise
`ValueError` for the rest; any exception while tracing sends the leaf stepwise, where it
is raised if the op really runs. Raise `NotImplementedError` for an attribute that is
not supported. `effects.fresh_bits()` is unseeded randomness.

**Tests** are rows for `tests/tensorflow/harness.py`, which asks TensorFlow.

Rules with `inputs="raw"` see the evaluator's own values. They are the ops that hold
state or call functions (control flow, variables and all `Resource*` ops, tensor lists,
optionals, datasets, iterators, tables, queues), `Assert`, `CheckNumerics`, `Print`,
`Timestamp`, and those that shapes travel through: `Const`, `Identity(N)`, `Snapshot`,
`StopGradient`, `PreventGradient`, `EnsureShape`, `Shape(N)`, `Size`, `Rank`,
`StridedSlice(Grad)`, `TensorStridedSliceUpdate`, `Slice`, `Pack`, `Unpack`,
`Concat(V2)`, `ConcatOffset`, `Split(V)`, `Reshape`, `ExpandDims`, `Squeeze`,
`Transpose`, `InvertPermutation`, `Fill`, `ZerosLike`, `OnesLike`, `Empty`, `Range`,
`Tile`, `BroadcastTo`, `BroadcastArgs` and `BroadcastGradientArgs`. Arithmetic on shapes
(`Mul`, `Prod`, `Cast`, `GatherV2`...) has shortcuts in `shape_arithmetic.py`, in front
of the general rules, which need not care.
"""

import importlib
import pkgutil

from tff_xla._src.tensorflow.graph import op_registry

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def supported() -> dict[str, list[str]]:
    """Returns the names of the ops that have a rule, by family."""
    families: dict[str, list[str]] = {}
    for op, rule in sorted(op_registry.RULES.items()):
        families.setdefault(rule.family, []).append(op)
    return dict(sorted(families.items()))
