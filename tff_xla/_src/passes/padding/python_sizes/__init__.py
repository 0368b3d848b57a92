"""Makes a symbolic size act as a Python `int` while a function is traced.

Users write `len(x)`, `if n > 1` or `0.8 * n`, and must get what Python would give for
each client's true size. Read `int_methods` first: it wraps the methods of JAX's size
class. `questions` answers those that have one answer for all sizes, `reals` holds
results that are floats, and `callers` tells the user's code from JAX's own.

`sys._getframe` counts frames here, so a new level of calls changes who seems to call.
"""
