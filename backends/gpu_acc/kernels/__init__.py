"""Runs as GpuAcc compiles a subgraph.

Generates OpenCL C for each layer. Nothing here touches a device.
"""
