"""The execution contexts, to which `federated_language` hands each call.

Read `sync_context` first: it keeps one compiled program for each computation, and runs
it. `async_context` does the same in threads, and `mergeable_context` splits a cohort
into subrounds, which it gives to async contexts. `dry_run` finds the computation and
the context of a call without making it, for `to_jax`, `explain` and `verify`.
"""
