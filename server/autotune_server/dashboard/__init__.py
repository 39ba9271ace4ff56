"""Serves the pages that people read."""
