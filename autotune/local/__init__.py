"""Runs a job from the user's machine: a local service, the output folder and the progress display."""
