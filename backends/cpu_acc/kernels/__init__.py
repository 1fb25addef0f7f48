"""Generators of kernels, by family of operators. They run while a graph is lowered.

Each reads like the loop nest that it emits.
"""
