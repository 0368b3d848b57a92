"""Runs computations: arguments in, executables or stepwise, results out.

A call goes down this list; each line is one job, and its modules.

    The context         contexts, asynchronous, mergeable (slicing cuts its cohort)
    Its program         higher_order, program
    Argument to atoms   arguments, splitting, snapshots
    Compiled or not     runner; stepwise for what is not; repeats for a shortcut
    Atoms to inputs     packing: dealing, feeding, pools, capacities
    The XLA program     executable: operands, tuning, launching
    Atoms to result     results

Beside it:

    Clients' values     clients; population, with compact, joined and loaders
    Where it runs       devices, hosts, threads
    Errors              naming, nans, deferring
    The rest            caches; capturing, for `to_jax`, `explain` and `verify`; loading
"""
