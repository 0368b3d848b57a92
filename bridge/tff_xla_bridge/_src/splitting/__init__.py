"""Moves a local computation's work on its data out of it, and into the input pipeline.

Two kinds of local computation cannot be compiled as they are. One handles strings in
its elements. The other goes over a shuffled dataset twice, or over the start of an
infinite one, where the worker would have the elements of one whole pass. So such a
computation is cut in two: its *passes*, which are pipelines that TensorFlow reads
through the cache, and the rest, which takes a sequence of numbers for each pass.

A client's name is cut out likewise, before that: see `names`, and then `hoisting`.

Read `computations` first, which chooses what to split. `passes` finds the pipelines,
and `strings` adds to one a map that turns its strings into numbers. Both work on a
`bodies.Body`, in which the calls that matter have been inlined.
"""
