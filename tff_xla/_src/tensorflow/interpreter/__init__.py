"""Evaluates a graph, with its branches and loops, traced or on concrete values."""
