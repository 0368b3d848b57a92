"""The ways to use a computation other than calling it in a context.

Each is named after the public name that it implements; `self_check` is
`python -m tff_xla`.
"""
