"""Runs on the boards: from the bytes of a photo to its pixels.

Libraries decode, and these modules notice lost data.
"""
