"""The clients' ids, and the state that clients keep between rounds.

`client_ids.py` says what a cohort is, and `store.py` keeps a state for each id. The
functions that make a population are in `tff_xla/data/`.
"""

from tff_xla.learning._data.store import ClientStore
