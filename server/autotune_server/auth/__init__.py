"""Decides who is calling, from a token or from a browser's login."""
