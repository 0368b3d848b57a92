"""Turns PyTorch code into JAX functions. Its modules import PyTorch.

`exporting` traces a function of tensors with `torch.export`. Meanwhile `watching`,
`substitutes` and `custom_gradients` keep or refuse what the export would lose. The
result is a `graphs.Graph`, which `interpreter` evaluates with the rules in `ops`, and
with 64 bits where `integers` says so. A graph holds only for some `sizes`, so
`functions` keeps as many as it needs. `losses` is what `learning.from_torch` calls; it
makes a module's weights arguments, with the help of `modules` and `aliases`.

Read `functions` and `interpreter` first. To add an op, follow the recipe in `ops`.
"""
