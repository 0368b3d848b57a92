"""Opens what earlier releases stored: pickles of the formats 1 and 2, and checkpoints.

`pickles.py` finds the names in such a pickle, `states.py` gives an old `State` what it
lacks, and `checkpoints.py` reads the checkpoint format 1. Results and packed data are
opened by `tff_xla/_src/old_pickles.py`, since `learning` cannot see inside them.
"""
