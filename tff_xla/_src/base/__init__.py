"""What every part builds on: JAX's own data structures, and our errors."""
