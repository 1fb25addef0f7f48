"""The first step of a compile: from a graph's nodes to generated kernels.

`support` says which operators CpuAcc takes, and `lower` is where a graph enters.
"""
