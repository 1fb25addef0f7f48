"""Decides what runs when, on the driver.

It queues items, forms batches for a plan's lanes, and retries what was lost.
"""
