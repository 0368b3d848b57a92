"""Turns a `Computation` into one JAX function, in two steps.

`planning` makes a plan, a flat list of calls and aggregations. `lowering` traces that
plan as a loop over each device's clients, with collectives after it.
"""
