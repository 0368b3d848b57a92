"""One row for each op that needs no more. `ops/__init__.py` says how to add one."""

import re
import textwrap

import numpy as np
import pytest

from tests.frontends.tensorflow import harness
from tests.frontends.tensorflow.harness import floats
from tff_xla._src.frontends.tensorflow import ops
from tff_xla._src.frontends.tensorflow.graph import op_registry

raw = harness.tf.raw_ops

# The op, a function that calls it, and its arguments. The first axis of the first
# argument is the batch.
ROWS = [
    ("EnsureShape", lambda x: raw.EnsureShape(input=x, shape=[None, 5]), floats(3, 5)),
    ("InvertPermutation", lambda x: raw.InvertPermutation(x=x), np.int32([2, 0, 1])),
    ("NthElement", lambda x: raw.NthElement(input=x, n=1), floats(3, 5)),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_an_op_agrees_with_tensorflow(row):
    op, fn, *args = row
    harness.check(fn, *args, op=op, batched=[0])


def test_the_example_of_the_recipe_works(monkeypatch):
    rule, row = re.findall(r"(?:^ {7}.*\n+)+", ops.__doc__, re.MULTILINE)
    monkeypatch.delitem(op_registry.RULES, "NthElement")
    exec(textwrap.dedent(rule), {"__name__": "example"})
    test_an_op_agrees_with_tensorflow(*eval(row.strip()))
