"""`verify`: compares a compiled call with each of its leaves run eagerly."""

from tff_xla._src.verify.check_steps import verify
