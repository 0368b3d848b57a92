"""Turns JAX functions, HLO modules and protos into local computations."""
