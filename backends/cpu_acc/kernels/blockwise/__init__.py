"""Dense layers whose weights stay packed in blocks. `kernel.py` chooses how they are multiplied.

`on_bytes.py` multiplies the codes by an input that `rounding.py` has made bytes. `on_floats.py`
makes floats of a panel of weights at a time, which pays for many rows.
"""
