"""Helpers for the ops on strings, which run in Python since XLA has no strings.

Read `string_tensors.py` first. `hashes.py` has TensorFlow's hash functions.
"""
