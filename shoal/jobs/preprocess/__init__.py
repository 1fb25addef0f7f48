"""Runs beside the backend, on the boards.

Turns an item as it travels into the model's inputs: decode, resize, normalise.
"""
