"""Runs JAX functions on padded arrays, exactly as if they were not padded.

XLA needs fixed shapes, while clients' arrays differ in size. So an array is stored at a
bound, with its true size beside it (`values.Padded`). A function of such arrays is
traced with symbolic sizes, and `interpreter` evaluates its jaxpr at the bounds, using
`rules` that keep the padding out of the results.

There are two slower routes. An equation that no rule covers gets a branch for each of
its exact sizes (`exact_sizes`). A function whose Python code depends on a size is
traced once for each range of sizes in which it acts alike (`cases`).

Read `values` and `api` first. To add a rule, follow the recipe in `rules`.
"""

from tff_xla._src.passes.padding import rules  # Importing the rules registers them.
from tff_xla._src.passes.padding.api import call, expand, unnested
from tff_xla._src.passes.padding.buckets import with_passes
from tff_xla._src.passes.padding.repeats import warning_of_repeats
from tff_xla._src.passes.padding.symbols import padded_size
from tff_xla._src.passes.padding.values import Dim, Padded, is_padded
