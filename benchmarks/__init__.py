"""The benchmarks. In the repository's root, run `python -m benchmarks --help`."""
