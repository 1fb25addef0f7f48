"""Runs as a graph is built, and again when a call gives its sizes.

Shape inference, and what is known of the sizes that change from call to call.
"""
