"""Runs in the user's process.

It loads networks on the actors, sends them batches, and follows the controller's state.
"""
