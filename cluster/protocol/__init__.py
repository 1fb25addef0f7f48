"""Runs in every kind of process.

These are the messages that drivers, the controller, actors and agents send each other.
"""
