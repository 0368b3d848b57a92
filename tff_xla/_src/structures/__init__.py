"""Between Python values, `fl` types, and flat lists of atoms.

An atom is what is left of a type without its structs and placements: one tensor,
or one sequence, whose elements are in turn flat tuples of atoms.
"""

from tff_xla._src.structures import foreign
from tff_xla._src.structures.flattening import (
    DICTS,
    attributes,
    build,
    fields,
    flat_types,
    flatten,
    paths,
    steps,
)
from tff_xla._src.structures.inference import infer, type_of
from tff_xla._src.structures.mismatch import MismatchError, describe, inside
from tff_xla._src.structures.tensors import (
    accumulation_dtype,
    dtype_of,
    empty_shape,
    fits,
    is_text,
    to_tensor,
)
