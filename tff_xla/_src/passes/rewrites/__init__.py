"""Passes that replace single operations which XLA runs slowly inside a loop.

Each file has one family. The docstring of `passes` says how to add one.
"""
