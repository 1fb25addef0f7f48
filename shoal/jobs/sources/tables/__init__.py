"""Runs in the user's process, as a job starts and as it reads.

Tables as inputs: a reader for each format, what cells hold, and the source over them.
"""
