"""Runs the user's code where the kernel keeps it from changing their files."""

from autotune_worker.sandbox.scratch import VARIABLE, NoSandbox, Sandbox, Scratch

__all__ = ["VARIABLE", "NoSandbox", "Sandbox", "Scratch"]
