"""Explains a job's outcome as typed findings, and makes text from them last."""
