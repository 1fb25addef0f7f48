"""Decides what runs where, on the driver.

Backends' offers and measured costs go in, and a plan of lanes comes out.
"""
