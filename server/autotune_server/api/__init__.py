"""Serves the REST API as thin routes over the queue's operations."""
