"""Makes a symbolic size act as a Python `int` while a function is traced."""
