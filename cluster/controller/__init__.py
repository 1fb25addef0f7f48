"""Runs in the controller, one actor on the head.

It tracks boards, drivers and plug-ins, and starts and restarts the backend actors.
"""
