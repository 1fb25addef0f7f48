"""Runs in the user's process, as answers arrive.

Writes the results file, the files that its rows name, and the record that resumes them.
"""
