"""Runs in a driver or an agent, before it joins a head.

It has the head's address, the cluster's token, and the certificates for TLS.
"""
