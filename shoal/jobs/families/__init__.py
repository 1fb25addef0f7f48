"""Chosen in the user's process; a family's decoder then runs beside the backend.

Each module recognises one maker's models, and says how to prepare their inputs and read them.
"""
