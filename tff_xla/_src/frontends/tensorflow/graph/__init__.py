"""Parses a `GraphDef`, and holds the table from the names of ops to their rules.

Read `graphs.py` first: its `Node` and `Function` are what the rest of the front end
sees. `schema.py` and `attributes.py` decode the bytes, `limits.py` refuses graphs that
are too large, and `op_registry.py` has the decorators that register a rule.
"""

from tff_xla._src.frontends.tensorflow.graph.graphs import Edge, Function, Node
from tff_xla._src.frontends.tensorflow.graph.op_registry import (
    numpy_rule,
    raw_rule,
    rule,
)
