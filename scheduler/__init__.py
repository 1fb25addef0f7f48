"""Decides what runs where (`planning`) and when (`dispatch`), on the driver.

It has no Ray, clock or thread: events go in, and instructions come out.
"""
