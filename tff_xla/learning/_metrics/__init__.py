"""Makes a loss's metrics those of all the examples, whatever the batches.

A metric such as F1 is a function of sums over examples. Clients add up the sums, and
the function is applied once, at the end. Read `measures.py` first, then `analysis.py`.

`trials.py` traces the loss for several sizes of batch, and `graphs.py` lays the traces
side by side. `dependence.py` finds how each value depends on the examples, and
`sizes.py` how on their number. `cuts.py` then cuts a metric at its sums, with
`moments.py` for those like a variance's. `totals.py` holds the sums.
"""

from tff_xla.learning._metrics.formulas import Formula
from tff_xla.learning._metrics.measures import Measures
from tff_xla.learning._metrics.totals import Totals
