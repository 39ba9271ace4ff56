"""Starts rank processes from the long-lived process, watches them and ends them."""
