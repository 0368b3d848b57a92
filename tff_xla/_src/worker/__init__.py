"""The process that runs computations for `tff_xla_bridge`.

TFF 0.87 cannot share a process with a current JAX. So the bridge, which lives in the
user's process, starts this one as `python -m tff_xla._src.worker REQUESTS REPLIES`,
with the descriptors of two pipes. `docs/bridge.md` lists the messages.

Read `server` first: it is the loop that answers calls. `wire` turns a message into
bytes, and `values` turns the values in it into flat values. `computations` runs one
computation, and `remote` asks the bridge to run the parts that cannot run here.
"""
