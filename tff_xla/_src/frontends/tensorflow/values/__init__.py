"""The values that flow along the edges of a graph.

Read `tensors.py` first: it defines `Tensor`, and explains how a shape that the graph
computes stays known while tracing. `data_movement.py` slices and reshapes such tensors.
An edge may also carry a list (`tensor_list.py`) or the handle of a variable, a table or
an iterator (`resources.py`). `varying_dims.py` helps with arrays that are `Padded`.
"""

from tff_xla._src.frontends.tensorflow.values.resources import Handle
from tff_xla._src.frontends.tensorflow.values.tensors import Tensor, to_jax
