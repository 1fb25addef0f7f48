"""The Python interface, which runs in the user's process.

`compile` gives a local network, and `Runtime.prepare` a remote one.
"""
