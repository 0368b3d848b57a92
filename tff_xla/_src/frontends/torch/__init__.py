"""Turns PyTorch code into JAX functions. Its modules import PyTorch.

`exporting` traces a function of tensors with `torch.export`, while `watching` mends or
refuses what the export would lose. The result is a `graphs.Graph`, which `interpreter`
evaluates with the rules in `ops`. A graph holds only for the sizes that `sizes` says,
so `functions` keeps as many as it needs. `losses` is what `learning.from_torch` calls;
it makes a module's weights arguments, with the help of `modules`.

Read `functions` and `interpreter` first. To add an op, follow the recipe in `ops`.
"""
