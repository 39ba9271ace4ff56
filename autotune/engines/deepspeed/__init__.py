"""Holds all that is particular to DeepSpeed ZeRO."""
