"""Autotune's domain and command line. The server and the worker import this package; it imports neither."""
