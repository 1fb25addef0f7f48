"""Runs in the user's process, for `shoal plan`, `compare` and `doctor`.

What runs where and why, whether it gives the right answers, and what this machine lacks.
"""
