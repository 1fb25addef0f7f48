"""Runs in the user's process, before and after a job with --truth.

Reads the true answers, and scores the results against them.
"""
