"""Chosen in the user's process, and run beside the backend.

Turns a model's outputs into an answer: classes, boxes, a mask or raw arrays.
"""
