"""`tff_xla.verify`: compares a compiled call with each of its steps run eagerly.

Read `check_steps` first. `tolerances` decides whether a difference is only rounding.
"""

from tff_xla._src.entry_points.verify.check_steps import verify
