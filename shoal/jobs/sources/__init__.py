"""Runs in the user's process, as a job starts and as it reads.

Finds the items that the INPUT arguments name, and reads each on demand.
"""
