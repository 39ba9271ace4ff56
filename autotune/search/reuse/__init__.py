"""Lets a job start from what earlier jobs measured. docs/reuse.md describes it."""
