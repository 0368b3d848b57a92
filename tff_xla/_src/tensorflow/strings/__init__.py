"""Tensors of strings, and the functions that hash them."""
