"""Starts, joins and stops Ray, in whichever process needs it.

All knowledge of Ray's private interfaces and error texts is here.
"""
