"""TensorFlow's random numbers, bit for bit.

Read `philox.py` first: it is the generator of random bits. `distributions.py` and
`rejection.py` turn those into samples, and `seeding.py` decides where in the sequence
of bits an op starts. The rules are in `ops/sampling.py`.
"""
