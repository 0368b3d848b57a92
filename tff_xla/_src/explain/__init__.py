"""What a call would run, as text and as a picture."""

from tff_xla._src.explain.inspect_call import explain
