"""Runs on each board, from `shoal cluster up` or `join`.

The service restarts the agent, and the agent runs the board's Ray node.
"""
