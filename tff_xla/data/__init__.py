"""From tables, files and the standard data sets to a `tff_xla.Population`.

Each client is a sequence of single examples, as `tff_xla.learning` takes them. The
functions that read need the extra `data`.
"""

# `_tables.py` and `_columns.py` read tables, `_leaf.py` LEAF's JSON, and
# `_databases.py` TFF's SQLite files, which `_standard.py` downloads and preprocesses.
# `_spellings.py` finds strings that would mislead, and `_schemas.py` keeps what the
# numbers stand for. `_arrays.py`, `_partitions.py` and `_mixes.py` divide arrays among
# clients; their functions are public in `tff_xla.learning`. `_map_style.py` reads
# PyTorch's data sets for them.

from tff_xla.data._databases import from_tff
from tff_xla.data._leaf import from_leaf
from tff_xla.data._masks import Masked, pad
from tff_xla.data._splits import train_test_split
from tff_xla.data._standard import cifar100, emnist, shakespeare
from tff_xla.data._tables import classes, from_table

__all__ = [
    "Masked",
    "cifar100",
    "classes",
    "emnist",
    "from_leaf",
    "from_table",
    "from_tff",
    "pad",
    "shakespeare",
    "train_test_split",
]

for _name in __all__:  # A pickle then names this module.
    globals()[_name].__module__ = __name__
