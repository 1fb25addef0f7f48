"""Starts, joins and stops Ray, in whichever process needs it.

All knowledge of Ray's private interfaces and error texts is here.
"""

GPU_LABEL = "shoal-gpu"  # "no" spares a board the start of an actor that would find nothing
