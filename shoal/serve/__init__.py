"""`shoal serve`: networks behind the Open Inference Protocol, and behind Frigate's.

All of it runs on one event loop in the driver, except the hooks, which run beside the backends.
"""
