"""Runs wherever a backend does: in its actor, or in the user's process.

It starts backends, checks what they return, and runs batches on them.
"""
