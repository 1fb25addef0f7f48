"""Attention, with no score matrix in memory. `kernel.py` chooses between the two loop nests.

`many_queries.py` is for encoders and prompts, and `few_queries.py` for decoding.
"""
