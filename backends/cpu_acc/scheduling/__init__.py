"""The second step of a compile: from kernels to the order and the memory of their calls.

Fuses layers, tiles them by rows, and cuts the work into tasks for threads.
"""
