"""A small vector language that becomes LLVM IR, and the compiler behind it.

Kernels are written in it, over views of tensors, and are collected as steps.
"""
