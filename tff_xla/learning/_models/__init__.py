"""`Model`, and the adapters for Flax and Equinox."""
