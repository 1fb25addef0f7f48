"""Runs in a backend actor, one for each backend and board.

It compiles stages, runs batches, and reports its health to the controller.
"""
