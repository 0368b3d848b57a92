"""Turns JAX functions, HLO modules and protos into local computations.

Read `local_computation` first: it is what every front end produces. `protos` picks the
front end for a proto. `jax` is for the functions that users give to
`tff_xla.computation`, `tensorflow` for graphs, and `hlo` for what TFF's own JAX front
end serialised. `registry` lets a proto refer to a JAX function, and decides how long
that function lives.
"""
