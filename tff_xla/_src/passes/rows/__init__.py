"""Makes a client that trains an embedding table cost what the rows that it touches do.

The gradient of a lookup is a scatter into zeros. So if the optimizer leaves a row
without a gradient alone, a client's table differs from the server's in a few rows, and
its update is zero in all others. This pass never makes such arrays whole:

- `touched` lists the rows that a client has written to so far.
- `tables` stands for an array by how to compute any of its rows. What a loop carries
  is stored, but only the listed rows, in a buffer that a device's clients share.
- `untouched` says what all other rows hold, and when: `w - rate * 0` is `w` only if the
  rate is finite. Where that fails as the program runs, every row is put on the list. So
  a NaN or an infinity goes where it would have gone, only no faster.
- `lookups` recognises the gathers and scatters of rows.
- `storing` writes the buffers, and `sums` adds the rows up over the clients.
- `interpreter` evaluates a jaxpr on such values, for the arrays that `choosing` picks.
  `api` joins that to the sums.

Each listed row goes through the operations of the original, in their order. Untouched
rows differ in two ways. They keep the sign of a zero, which adding 0 can change. And
the sum of `weight * row` over the clients becomes the sum of the weights times the row.
"""

from tff_xla._src.passes.rows.api import TOUCHED_ROWS, Client, transformed
from tff_xla._src.passes.rows.sums import SparseSum
