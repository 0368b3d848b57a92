"""`tf.data` inside a local computation.

Read `dataset.py` first. A `Dataset` holds no elements, only ways to produce them. While
tracing it produces a `sequences.Indexed`, which computes an element from its index
(`compiled.py`). Stepwise it produces a Python iterator (`streams.py`).
`shuffling.py` and `iterators.py` have both forms. The rules are in `ops/dataset*.py`.
"""
