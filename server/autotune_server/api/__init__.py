"""Thin HTTP routes over the queue's operations."""
