"""Turns JAX functions, HLO modules and protos into local computations.

`protos` picks the front end for a proto. `jax` is for the functions that users give to
`tff_xla.computation`, and `hlo` for what TFF's own JAX front end serialised. TensorFlow
graphs have their own package, `tensorflow`.
"""
