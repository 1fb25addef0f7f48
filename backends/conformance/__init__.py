"""Runs in tests, Shoal's own and those of a plug-in's author.

Small seeded graphs for every operator, and a check of any backend against CpuRef.
"""

from shoal.backends.conformance.case import Case
from shoal.backends.conformance.catalogue import cases
from shoal.backends.conformance.check import Report, check_backend

__all__ = ["Case", "Report", "cases", "check_backend"]
