"""Holds all that is particular to PyTorch DDP and FSDP2."""
