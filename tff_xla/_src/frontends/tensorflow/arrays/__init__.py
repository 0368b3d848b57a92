"""Array operations that several families of ops share. Each module stands alone.

`rounding.py` keeps XLA from changing the last bit of a result, `strided_slice.py`
decodes `x[a:b, i]`, and `windows.py` serves convolutions and pooling.
"""
