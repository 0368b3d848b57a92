"""The clients' data, their ids, and the state that they keep between rounds.

Read `splits.py` first: it divides a data set among clients, as `partitions.py` assigns
them. `client_ids.py` says what an id and a cohort are, and `store.py` keeps a state for
each id.
"""

from tff_xla.learning._data.partitions import (
    plot_split,
    split_dirichlet,
    split_iid,
    split_like,
    split_shards,
)
from tff_xla.learning._data.splits import population
from tff_xla.learning._data.store import ClientStore
