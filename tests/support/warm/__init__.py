"""Starts Python commands by forking an interpreter that has already imported their libraries.

Imports are most of what a short command costs. Everything else stays real: each command and each of its children is a
process of its own, with its own arguments, environment, streams, signals and exit status.
"""
