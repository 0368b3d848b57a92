"""Runs JAX functions on padded arrays, exactly as if they were not padded.

A function is traced with symbolic sizes, and its jaxpr is evaluated at the padded
sizes by the `rules`. An equation that no rule covers switches over its exact sizes
(`exact`); so does a whole function that needs its sizes as Python ints (`cases`).
"""

from tff_xla._src.padding import rules  # It fills the table.
from tff_xla._src.padding.api import call, expand
from tff_xla._src.padding.buckets import narrowed
from tff_xla._src.padding.values import Dim, Padded, is_padded
