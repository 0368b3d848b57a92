"""TFF's tutorials and baselines, on native and on the bridge.

It runs in TFF's environment, so it keeps to Python 3.9. `databases` writes the data,
`baselines` and `tutorials` build the programs, and `__main__` compares the runtimes.
"""
