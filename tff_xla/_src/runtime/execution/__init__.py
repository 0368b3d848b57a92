"""Runs one plan: compiled where it can, and stepwise where it must.

Read `invocation` first, which takes a call from its argument to its result. Its
`plan_runner` packs the values, and finds or compiles the `executable` for their layout.
`operands` and `xla_options` are what that gives to XLA, and `fast_path` skips the
packing when a small call repeats. A step that cannot be compiled goes to `stepwise`.
`deferred_checks`, `debug_nans` and `error_context` are about reporting errors.
"""
