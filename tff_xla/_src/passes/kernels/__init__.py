"""Our own CPU kernels for products, convolutions, pools, sorts and fused loops.

They work in float32, read their operands in place and take their sizes at run time, so
a short batch costs only its real rows. `csrc/` has the C++, which `setup.py` builds.

Read `placing` first. Its passes ask `contractions`, `convolutions`, `sparse`, or
`pools` for a kernel in place of an equation. Most of them describe a sum of products as
`regions` over `views` of the operands; `products` then lets that one kernel take over
the equations that follow. `fusion` gathers what is left into `loops`, and
`instructions` has a rule for each elementwise primitive. The kernels sum in another
order than XLA, so bits differ.

A change needs a case in `tests/passes/kernels/`, which compares with NumPy or XLA for
each instruction set and under AddressSanitizer. `make` builds the C++ again.
"""

from tff_xla._src.passes.kernels.library import Status, cores, off, status
