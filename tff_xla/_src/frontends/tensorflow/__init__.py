"""Runs TensorFlow graphs with JAX, without importing TensorFlow.

TFF stores each `tff.tensorflow.computation` as a serialised graph. `from_proto` parses
it and returns a `LocalComputation`, whose function visits the nodes in order and calls
the *rule* of each node's op: a small JAX function that does what the op does. When JAX
traces that function, the graph becomes part of the XLA program. If the graph needs
something that XLA lacks, the same function runs stepwise, on concrete values.

Read `bindings.py` first, and then `interpreter/evaluator.py`. To add an op, follow the
recipe in `ops/__init__.py`. Each folder imports only from those listed after it:

* `ops/`: the rules, one module for each family of ops.
* `datasets/`: `tf.data`.
* `random/`, `strings/` and `arrays/`: code that several families share.
* `interpreter/`: the loop over the nodes, and branches and loops under a trace.
* `values/`: tensors, tensor lists and resources.
* `graph/`: the parser, and the table from ops to rules.
"""

from tff_xla._src.frontends.tensorflow import ops  # Registers the rules.
from tff_xla._src.frontends.tensorflow.bindings import from_proto
