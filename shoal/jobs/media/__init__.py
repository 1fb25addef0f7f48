"""Recordings and videos, through PyAV. Only a job that has some imports this folder.

The driver cuts a file into pieces of encoded packets, and a board decodes each on its own.
"""
