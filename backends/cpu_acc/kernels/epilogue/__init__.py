"""What a kernel does to its results in registers, before it stores them.

Fused elementwise operators, and the rescaling of quantised sums.
"""
