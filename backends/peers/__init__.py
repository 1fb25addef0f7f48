"""LiteRT and ONNX Runtime as backends, which run only when they are named.

They use nothing that a plug-in could not.
"""
