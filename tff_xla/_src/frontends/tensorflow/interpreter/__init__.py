"""Evaluates a graph, either while JAX traces it or on concrete values.

Read `evaluator.py` first: it is the loop that calls each node's rule. The rest serves
traced code only. `nested_trace.py` turns TensorFlow's branches and loops into JAX's,
`carry_template.py` decides which values those have to carry, and `trip_count.py` finds
the length of a loop. `dynamic_length.py` compiles results whose length depends on data.
"""
