"""`tff_xla.explain`: what a call would run, as text and as a picture.

Read `inspect_call` first. It packs and compiles a call as `execution` would, without
running it. `report` puts what it finds into words, and draws it.
"""

from tff_xla._src.entry_points.explain.inspect_call import explain
