"""What flows along the edges of a graph: tensors, lists and resources."""
