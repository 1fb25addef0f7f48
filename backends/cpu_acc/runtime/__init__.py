"""Runs a compiled subgraph.

Caches and links its machine code, and calls it on a pool of threads.
"""
