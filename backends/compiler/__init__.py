"""Runs inside CpuAcc and GpuAcc as they compile a subgraph.

What their compilers share: operand checks, elementwise fusion and the memory plan.
"""
