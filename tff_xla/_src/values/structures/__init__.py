"""Converts between Python values, `fl` types, and lists of flat values.

A *flat value* is what is left of a value without its structs and placements: one
tensor, or one sequence, whose elements are in turn tuples of flat values. Everything
behind the API works on lists of them.

Read `flattening` first: it takes a value apart and builds it again. `tensors` converts
and checks one tensor, and `inference` finds the type of a pytree.
"""

from tff_xla._src.values.structures import foreign
from tff_xla._src.values.structures.flattening import (
    DICTS,
    attributes,
    build,
    fields,
    flat_types,
    flatten,
    paths,
    steps,
)
from tff_xla._src.values.structures.inference import KeyOrder, infer, type_of
from tff_xla._src.values.structures.mismatch import MismatchError, describe, inside
from tff_xla._src.values.structures.tensors import (
    dtype_of,
    empty_shape,
    fits,
    has_text,
    is_text,
    to_tensor,
)
