"""What a network is, for every process.

Its graph, operators, quantisation, importers and rewrites. Nothing here knows of a device.
"""
