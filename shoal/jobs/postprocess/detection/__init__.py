"""Runs beside the backend, on the boards.

Turns a detector's outputs into boxes on the photo, with their polygons, key points or angles.
"""
