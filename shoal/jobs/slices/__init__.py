"""Neighbouring inputs of a long job travel as one item, and come back as encoded rows.

So the driver does little for each. It cuts and reads them, and the hooks run on the boards.
"""
