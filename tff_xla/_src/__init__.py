"""The implementation. Only the names that `tff_xla` exports are public.

Four parts do the work. `frontends` read local computations in JAX, TensorFlow or HLO.
The `compiler` turns a computation into a plan, and the plan into one JAX function.
`passes` transform the jaxprs in that function, and the `runtime` feeds it the clients'
data. `docs/architecture.md` follows one call through them.
"""
